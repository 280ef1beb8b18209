#include "kernels/model/cpu/pages.h"

#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/fp8.h"

enum {
    BELOW_BFLOAT16 = 0xffff, // the bits of a float32 that a bfloat16 lacks
    RUN_VALUES = 8,          // a loop of this fixed length is compiled to vectors
};

static struct entry_place place_of_slot(const struct page_layout *layout, uint32_t slot,
                                        uint32_t kv_head)
{
    uint32_t block_tokens = layout->shape->block_tokens;
    return cpu_entry_place(layout, slot / block_tokens, kv_head, slot % block_tokens);
}

static void store_values(enum dtype dtype, const float *values, size_t count, char *stored)
{
    for (size_t i = 0; i < count; i++) {
        dtype_write(dtype, stored, i, values[i]);
    }
}

static float round_up_to_bfloat16(float size)
{
    uint32_t bits = 0;
    memcpy(&bits, &size, sizeof bits);
    bits = (bits + BELOW_BFLOAT16) & ~(uint32_t)BELOW_BFLOAT16;
    memcpy(&size, &bits, sizeof size);
    return size;
}

void cpu_store_plain(const struct page_layout *layout, char *pages, uint32_t slot, uint32_t kv_head,
                     const float *key, const float *value)
{
    struct entry_place place = place_of_slot(layout, slot, kv_head);
    size_t dim = layout->shape->head_dim;
    const float *parts[] = {key, value};
    for (size_t part = 0; part < COUNT_OF(parts); part++) {
        char *stored = pages + place.entry + part * layout->entry_bytes / 2;
        if (layout->shape->is_fp8) {
            float scale = round_up_to_bfloat16(fp8_scale(parts[part], dim));
            dtype_write(DTYPE_BFLOAT16, pages + place.scales, part, scale);
            fp8_encode(parts[part], dim, scale, stored);
        } else {
            store_values(layout->dtype, parts[part], dim, stored);
        }
    }
}

static enum dtype fp8_rope_dtype(const struct page_layout *layout)
{
    return layout->dtype == DTYPE_FLOAT16 ? DTYPE_FLOAT16 : DTYPE_BFLOAT16;
}

void cpu_store_latent(const struct page_layout *layout, char *pages, uint32_t slot,
                      const float *values)
{
    const struct attention_shape *shape = layout->shape;
    char *entry = pages + place_of_slot(layout, slot, 0).entry;
    if (!shape->is_fp8) {
        store_values(layout->dtype, values, shape->head_dim, entry);
        return;
    }
    uint32_t dim = shape->latent_dim;
    memset(entry + dim, 0, fp8_rope_offset(dim) - dim);
    for (uint32_t first = 0; first < dim; first += FP8_GROUP) {
        uint32_t count = MIN(FP8_GROUP, dim - first);
        float scale = fp8_scale(values + first, count);
        dtype_write(DTYPE_FLOAT32, entry + dim, first / FP8_GROUP, scale);
        fp8_encode(values + first, count, scale, entry + first);
    }
    store_values(fp8_rope_dtype(layout), values + dim, shape->head_dim - dim,
                 entry + fp8_rope_offset(dim));
}

static void scale_run(float *values, float scale)
{
    for (size_t i = 0; i < RUN_VALUES; i++) {
        values[i] *= scale;
    }
}

void cpu_load_fp8_latent(const struct page_layout *layout, const struct cpu_loops *loops,
                         const char *entry, float *values)
{
    uint32_t dim = layout->shape->latent_dim;
    _Alignas(LINE_BYTES) uint16_t halves[MAX_LATENT_DIM];
    fp8_to_halves(entry, dim, halves);
    loops->widen(DTYPE_FLOAT16, halves, dim, values);
    for (size_t first = 0; first < dim; first += FP8_GROUP) {
        float scale = dtype_read(DTYPE_FLOAT32, entry + dim, first / FP8_GROUP) * FP8_HALF_FACTOR;
        for (size_t i = first; i < MIN(first + FP8_GROUP, dim); i += RUN_VALUES) {
            scale_run(values + i, scale);
        }
    }
    loops->widen(fp8_rope_dtype(layout), entry + fp8_rope_offset(dim),
                 layout->shape->head_dim - dim, values + dim);
}
