#include "engine/model/cache.h"

#include "base/status.h"
#include "engine/model/model.h"

uint64_t cache_page_bytes(const struct model *model)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    return (uint64_t)shape.kv_head_count * tile_bytes(&shape, model->dtype);
}

kvf_status cache_allocate(struct model *model, uint32_t block_count)
{
    model->cache.block_count = block_count;
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        TRY(model_allocate(model, block_count * cache_page_bytes(model), &model->cache.pages[i]));
    }
    return KVF_OK;
}

void *cache_pages(const struct cache *cache, uint32_t layer)
{
    return cache->pages[layer];
}
