// Where a model's KV lies on the device.
#ifndef KVFERRY_ENGINE_MODEL_CACHE_H
#define KVFERRY_ENGINE_MODEL_CACHE_H

#include "engine/checkpoint/config.h"

struct cache {
    uint32_t block_count;
    void *pages[MAX_MODEL_LAYERS];
};

struct model;

// One block of one layer.
uint64_t cache_page_bytes(const struct model *model);
kvf_status cache_allocate(struct model *model, uint32_t block_count);
void *cache_pages(const struct cache *cache, uint32_t layer);

#endif
