#include "kernels/model/cpu/key_tile.h"

#include <string.h>

#include "kernels/model/cpu/fp8.h"

enum {
    DIRECT_QUERIES = 8 // so few do not pay for widening the values first
};

struct entries {
    const char *rows[TILE_KEYS];
    const char *scales[TILE_KEYS]; // only of plain fp8 entries
};

void key_tile_prepare(struct key_tile *tile, const struct attention_shape *shape)
{
    for (size_t i = 0; i < shape->head_dim; i++) {
        tile->key_rows[i] = (const char *)(tile->keys + i * TILE_KEYS);
    }
    if (padded_value_dim(shape) > value_dim(shape)) { // leftovers there could be slow subnormals
        memset(tile->values, 0, sizeof(float) * TILE_KEYS * padded_value_dim(shape));
    }
}

static void find_entries(const struct key_source *source, uint32_t number, struct entries *entries)
{
    static const float zeros[MAX_KEY_DIM];
    _Static_assert(MAX_KEY_DIM >= 2 * MAX_HEAD_DIM, "the zeros stand in for plain entries too");
    const struct page_layout *layout = source->layout;
    const char *pages = source->pages;
    uint32_t block_tokens = layout->shape->block_tokens;
    bool has_scales = scales_apart_bytes(layout->shape) > 0;
    struct span seen = within_tile(source->keys, number);
    for (size_t i = 0; i < TILE_KEYS; i++) {
        entries->rows[i] = (const char *)zeros;
    }
    for (size_t i = 0; has_scales && i < TILE_KEYS; i++) {
        entries->scales[i] = (const char *)zeros;
    }
    for (uint32_t first = seen.first; first < seen.end;) {
        uint32_t position = number * TILE_KEYS + first;
        uint32_t place = position % block_tokens;
        int32_t block = source->blocks[source->first_block + position / block_tokens];
        struct entry_place start = cpu_entry_place(layout, block, source->kv_head, place);
        uint32_t count = MIN(block_tokens - place, seen.end - first);
        for (size_t i = 0; i < count; i++) {
            entries->rows[first + i] = pages + start.entry + i * layout->entry_bytes;
        }
        for (size_t i = 0; has_scales && i < count; i++) {
            entries->scales[first + i] = pages + start.scales + i * FP8_SCALES_BYTES;
        }
        first += count;
    }
}

// One entry of each quarter of a tile, since several streams arrive faster than one.
// Unless it is inlined, GCC takes this for a function without effect, and drops the calls.
INLINE void prefetch_entries(const char *const rows[TILE_KEYS], size_t first, size_t entry_bytes)
{
    for (size_t offset = 0; offset < entry_bytes; offset += LINE_BYTES) {
        for (size_t i = first; i < TILE_KEYS; i += TILE_KEYS / TRANSPOSED_ROWS) {
            __builtin_prefetch(rows[i] + offset);
        }
    }
}

// As dtype_read, without a call for each key.
static float from_bfloat16(uint16_t bits)
{
    float value = 0;
    memcpy(&value, &(uint32_t){(uint32_t)bits << 16}, sizeof value);
    return value;
}

// Points the key's row at a copy of its fp8 entry, in the dtype that `readable_dtype` gives.
static void decode_entry(struct key_tile *tile, const struct key_source *source,
                         struct entries *entries, size_t key)
{
    const struct attention_shape *shape = source->layout->shape;
    if (shape->latent_dim) {
        float *values = tile->decoded.latent + key * shape->head_dim;
        cpu_load_fp8_latent(source->layout, source->loops, entries->rows[key], values);
        entries->rows[key] = (const char *)values;
        return;
    }
    uint16_t *halves = tile->decoded.plain + key * 2 * shape->head_dim;
    fp8_to_halves(entries->rows[key], 2 * shape->head_dim, halves);
    entries->rows[key] = (const char *)halves;
    uint16_t scales[2];
    memcpy(scales, entries->scales[key], sizeof scales);
    tile->key_scales[key] = from_bfloat16(scales[0]) * FP8_HALF_FACTOR;
    tile->value_scales[key] = from_bfloat16(scales[1]) * FP8_HALF_FACTOR;
}

static enum dtype readable_dtype(const struct page_layout *layout)
{
    if (!layout->shape->is_fp8) {
        return layout->dtype;
    }
    return layout->shape->latent_dim ? DTYPE_FLOAT32 : DTYPE_FLOAT16;
}

static void load_values(struct key_tile *tile, const struct key_source *source,
                        const struct entries *entries)
{
    const struct attention_shape *shape = source->layout->shape;
    enum dtype dtype = readable_dtype(source->layout);
    size_t dim = value_dim(shape);
    size_t width = padded_value_dim(shape);
    size_t offset_bytes = shape->latent_dim ? 0 : dim * dtype_bytes(dtype);
    bool is_wide_copy = shape->is_fp8 && shape->latent_dim;
    bool widens = (source->query_count > DIRECT_QUERIES && !is_wide_copy) || dim < width;
    for (size_t i = 0; i < TILE_KEYS; i++) {
        tile->value_rows[i] = entries->rows[i] + offset_bytes;
        if (widens) {
            float *value = tile->values + i * width;
            source->loops->widen(dtype, tile->value_rows[i], dim, value);
            tile->value_rows[i] = (const char *)value;
        }
    }
    tile->value_dtype = widens ? DTYPE_FLOAT32 : dtype;
}

void key_tile_load(struct key_tile *tile, const struct key_source *source, uint32_t number)
{
    const struct page_layout *layout = source->layout;
    enum dtype dtype = readable_dtype(layout);
    bool has_scales = scales_apart_bytes(layout->shape) > 0;
    struct entries entries;
    struct entries next;
    find_entries(source, number, &entries);
    find_entries(source, number + 1, &next);
    for (size_t first = 0; first < TILE_KEYS; first += TRANSPOSED_ROWS) {
        prefetch_entries(next.rows, first / TRANSPOSED_ROWS, layout->entry_bytes);
        if (has_scales) {
            __builtin_prefetch(next.scales[first]);
        }
        for (size_t key = first; layout->shape->is_fp8 && key < first + TRANSPOSED_ROWS; key++) {
            decode_entry(tile, source, &entries, key);
        }
        source->loops->transpose(dtype, entries.rows + first, layout->shape->head_dim,
                                 tile->keys + first, TILE_KEYS);
    }
    load_values(tile, source, &entries);
}
