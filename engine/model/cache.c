#include "engine/model/cache.h"

#include "base/status.h"
#include "engine/model/model.h"

// Larger slabs would not fill the bus any better.
#define MOST_SLAB_BYTES (64 * MIB)
#define MOST_CARRY_BYTES (256 * MIB)

enum {
    SLABS_POOL_SHARE = 16, // together they take this part of the pool's size at most
    PADDING_SHARE = 4,     // and the idle levels of sliding tables this part of their layers
};

// Returns how many tables there are, which may be too many.
static uint32_t deal(struct cache *cache, const struct config *config, uint32_t depth)
{
    uint32_t filled[MAX_BLOCK_TABLES] = {0};
    struct cache_shape *shape = &cache->shape;
    shape->table_count = 0;
    cache->depth = depth;
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        // To the store a window has at least two tokens.
        uint32_t window = config->window_tokens[layer] + (config->window_tokens[layer] == 1);
        uint32_t table = 0;
        while (table < shape->table_count &&
               (shape->window_tokens[table] != window || filled[table] == depth)) {
            table++;
        }
        if (table == MAX_BLOCK_TABLES) {
            return MAX_BLOCK_TABLES + 1;
        }
        shape->table_count = MAX(shape->table_count, table + 1);
        shape->window_tokens[table] = window;
        cache->tables[layer] = (uint8_t)table;
        cache->levels[layer] = (uint16_t)filled[table]++;
    }
    return shape->table_count;
}

// Every table costs the host some work in each step, so they are as deep as wastes little: nothing
// of the full layers, whose blocks are the many.
void cache_lay_out(struct cache *cache, const struct config *config, uint32_t block_tokens)
{
    cache->shape.block_tokens = block_tokens;
    cache->shape.chunk_tokens = KVF_MAX_CHUNK_TOKENS;
    uint32_t full_count = 0;
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        full_count += config->window_tokens[layer] == 0;
    }
    uint32_t most_levels = config->layer_count + (config->layer_count - full_count) / PADDING_SHARE;
    uint32_t depth = config->layer_count;
    while (depth > 1 &&
           (full_count % depth != 0 || deal(cache, config, depth) * depth > most_levels) &&
           deal(cache, config, depth - 1) <= MAX_BLOCK_TABLES) {
        depth--;
    }
    deal(cache, config, depth);
}

uint32_t cache_count_in_all_layers(const struct model *model, uint32_t block_count)
{
    return (uint32_t)divide_up((uint64_t)block_count * model->cache.depth,
                               model->config->layer_count);
}

uint32_t cache_entry_bytes(const struct model *model)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    return entry_stride_bytes(&shape, model->dtype) + scales_apart_bytes(&shape);
}

uint64_t cache_page_bytes(const struct model *model)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    return (uint64_t)shape.kv_head_count * tile_bytes(&shape, model->dtype);
}

uint64_t cache_token_bytes(const struct model *model)
{
    return (uint64_t)cache_entry_bytes(model) * model->config->layer_count *
           model->config->kv_head_count;
}

static uint64_t carry_row_bytes(const struct model *model)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    return sizeof(float) * shape.head_count * (value_dim(&shape) + CARRY_EXTRA_FLOATS);
}

uint32_t cache_count_slab_blocks(const struct cache *cache)
{
    return SLAB_COUNT * cache->slabs.token_count / cache->shape.block_tokens;
}

uint64_t cache_plan_slabs(struct model *model, uint64_t pool_bytes, uint32_t max_rows)
{
    struct cache *cache = &model->cache;
    uint32_t chunk_tokens = cache->shape.chunk_tokens;
    uint64_t chunk_bytes = chunk_tokens / cache->shape.block_tokens * cache_page_bytes(model);
    uint64_t slab_bytes = MIN(MOST_SLAB_BYTES, pool_bytes / SLABS_POOL_SHARE / SLAB_COUNT);
    cache->slabs.token_count = (uint32_t)MAX(slab_bytes / chunk_bytes, 1) * chunk_tokens;
    cache->slabs.max_rows = (uint32_t)MIN(max_rows, MOST_CARRY_BYTES / carry_row_bytes(model));
    return cache_count_slab_blocks(cache) * cache_page_bytes(model) +
           cache->slabs.max_rows * carry_row_bytes(model);
}

static kvf_status allocate_slabs(struct model *model)
{
    struct slabs *slabs = &model->cache.slabs;
    uint32_t block_count = cache_count_slab_blocks(&model->cache);
    int32_t *numbers = NULL;
    TRY(model_allocate(model, block_count * cache_page_bytes(model), &slabs->pages));
    TRY(model_allocate(model, slabs->max_rows * carry_row_bytes(model), &slabs->carry));
    TRY(model_allocate(model, block_count * sizeof *numbers, &slabs->blocks));
    TRY(model_allocate_host(model, block_count * sizeof *numbers, &numbers));
    for (uint32_t i = 0; i < block_count; i++) {
        numbers[i] = (int32_t)i;
    }
    model->ops->upload(model->device, slabs->blocks, numbers, block_count * sizeof *numbers);
    return KVF_OK;
}

kvf_status cache_allocate(struct model *model, uint32_t block_count)
{
    struct cache *cache = &model->cache;
    cache->block_count = block_count;
    for (uint32_t level = 0; level < cache->depth; level++) {
        TRY(model_allocate(model, block_count * cache_page_bytes(model), &cache->pages[level]));
    }
    return cache->slabs.token_count > 0 ? allocate_slabs(model) : KVF_OK;
}

void *cache_pages(const struct cache *cache, uint32_t layer)
{
    return cache->pages[cache->levels[layer]];
}
