// A run of one head's keys and values, taken from their pages and made ready to be multiplied.
#ifndef KVFERRY_KERNELS_MODEL_CPU_KEY_TILE_H
#define KVFERRY_KERNELS_MODEL_CPU_KEY_TILE_H

#include "base/util.h"
#include "kernels/model/cpu/pages.h"

enum {
    TILE_KEYS = PRODUCT_WIDTH_MULTIPLE, // tile number n begins at key n * TILE_KEYS of its sequence
    MAX_VALUE_DIM = MAX_LATENT_DIM,
};

struct span {
    uint32_t first;
    uint32_t end;
};

// One KV head of a sequence. Neither the table nor the pages are read for tokens outside `keys`.
struct key_source {
    const struct cpu_loops *loops;
    const struct page_layout *layout;
    const char *pages;
    const int32_t *blocks;
    int64_t first_block; // as in a batch_sequence
    uint32_t kv_head;
    struct span keys;
    uint32_t query_count; // that will use each tile
};

// Tokens outside the source's keys are zeros. Plain fp8 entries are left to be multiplied by their
// scales, which costs less in scores and weights than in keys and values.
struct key_tile {
    _Alignas(LINE_BYTES) float keys[MAX_KEY_DIM * TILE_KEYS]; // [dimension][key]
    float values[TILE_KEYS * MAX_VALUE_DIM];
    union {
        uint16_t plain[TILE_KEYS * 2 * MAX_HEAD_DIM];
        float latent[TILE_KEYS * MAX_KEY_DIM];
    } decoded; // from fp8
    float key_scales[TILE_KEYS];
    float value_scales[TILE_KEYS];
    const char *key_rows[MAX_KEY_DIM]; // into `keys`
    const char *value_rows[TILE_KEYS]; // of `padded_value_dim`, in `values`, `decoded` or the pages
    enum dtype value_dtype;
};

static inline uint32_t padded_value_dim(const struct attention_shape *shape)
{
    return (uint32_t)round_up(value_dim(shape), PRODUCT_WIDTH_MULTIPLE);
}

static inline struct span tiles_of(struct span keys)
{
    return (struct span){keys.first / TILE_KEYS, (uint32_t)divide_up(keys.end, TILE_KEYS)};
}

// Counted from the tile's start, and empty if they do not meet.
static inline struct span within_tile(struct span keys, uint32_t number)
{
    uint32_t start = number * TILE_KEYS;
    return (struct span){MIN(MAX(keys.first, start) - start, TILE_KEYS),
                         MIN(MAX(keys.end, start) - start, TILE_KEYS)};
}

// Once, before any number of loads of this shape.
void key_tile_prepare(struct key_tile *tile, const struct attention_shape *shape);

// It prefetches the next tile meanwhile.
void key_tile_load(struct key_tile *tile, const struct key_source *source, uint32_t number);

#endif
