// Where a model's KV lies on the device.
//
// The pool is `depth` arrays of pages, and a block is the same page of each. A layer has a table,
// which names its blocks, and a level, which is its array.
#ifndef KVFERRY_ENGINE_MODEL_CACHE_H
#define KVFERRY_ENGINE_MODEL_CACHE_H

#include "engine/checkpoint/config.h"
#include "engine/scheduler/shape.h"

enum {
    SLAB_COUNT = 4
};

// A long sequence's older keys pass through a ring of *slabs*, each a run of tokens of one layer.
struct slabs {
    uint32_t token_count; // of each; 0 if nothing is ever streamed
    uint32_t max_rows;    // of that sequence in a step
    void *pages;
    int32_t *blocks; // 0, 1, 2 and so on
    float *carry;
};

struct cache {
    struct cache_shape shape;
    uint32_t depth;
    uint8_t tables[MAX_MODEL_LAYERS];
    uint16_t levels[MAX_MODEL_LAYERS];

    uint32_t block_count;
    void *pages[MAX_MODEL_LAYERS]; // by level
    struct slabs slabs;
};

struct model;

// Deals the layers into tables.
void cache_lay_out(struct cache *cache, const struct config *config, uint32_t block_tokens);

// So many blocks of the pool as --kv-blocks counts them, rounded up.
uint32_t cache_count_in_all_layers(const struct model *model, uint32_t block_count);

// One token of one head of one layer, with its scales.
uint32_t cache_entry_bytes(const struct model *model);

// One block of one layer.
uint64_t cache_page_bytes(const struct model *model);

// What one token's KV takes in the store, over all layers and ranks.
uint64_t cache_token_bytes(const struct model *model);

// Sizes the slabs for a pool of so many bytes, and returns what they will take besides.
uint64_t cache_plan_slabs(struct model *model, uint64_t pool_bytes, uint32_t max_rows);
uint32_t cache_count_slab_blocks(const struct cache *cache);

// The pool, and the slabs if they are planned.
kvf_status cache_allocate(struct model *model, uint32_t block_count);
void *cache_pages(const struct cache *cache, uint32_t layer);

#endif
