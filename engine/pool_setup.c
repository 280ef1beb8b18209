// Sizes the KV pool, the same on all ranks, and decides whether requests may be longer than that.
//
// --kv-blocks counts blocks of all layers. The pool's own are those of one table.
#include <stdio.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/state.h"

// A GPU's pool takes this share of what the weights leave, less room for graphs and staging.
#define GPU_POOL_PERCENT 90
#define GPU_RESERVE_BYTES GIB
#define MOST_CPU_POOL_BYTES (4 * GIB)

enum {
    CPU_POOL_SHARE = 8 // of the machine's memory
};

static uint64_t block_bytes(const struct model *model)
{
    return cache_page_bytes(model) * model->cache.depth;
}

// Its `free_bytes` become what every rank can have.
static kvf_status describe_for_all(struct engine *engine, struct device_facts *facts)
{
    engine->model.ops->describe(engine->model.device, facts);
    facts->free_bytes /= divide_up(ranks_count(engine->ranks), facts->device_count);
    return ranks_find_least(engine->ranks, &facts->free_bytes);
}

static uint64_t default_pool_bytes(const struct device_facts *facts, uint32_t rank_count)
{
    if (facts->memory == KVF_MEMORY_HOST) {
        return MIN(MOST_CPU_POOL_BYTES, machine_memory_bytes() / CPU_POOL_SHARE) / rank_count;
    }
    uint64_t share = facts->free_bytes / 100 * GPU_POOL_PERCENT;
    return share - MIN(share, GPU_RESERVE_BYTES);
}

static kvf_status count_blocks(const struct engine *engine, const struct engine_params *params,
                               const struct device_facts *facts, uint32_t *count)
{
    const struct model *model = &engine->model;
    uint64_t most = INT32_MAX / params->block_tokens; // slots are numbered in 31 bits
    uint64_t fitting =
        MIN(most, default_pool_bytes(facts, params->rank_count) / block_bytes(model));
    uint64_t useful = divide_up(engine->facts.max_model_len, params->block_tokens) *
                      params->max_sequences * model->cache.shape.table_count;
    uint64_t asked =
        (uint64_t)params->block_count * engine->config.layer_count / model->cache.depth;
    uint64_t chosen = asked ? asked : MIN(fitting, useful);
    uint64_t reserve_bytes = facts->memory == KVF_MEMORY_HOST ? 0 : GPU_RESERVE_BYTES;
    uint64_t spare_bytes = facts->free_bytes - MIN(facts->free_bytes, reserve_bytes);
    if (chosen > most || chosen > spare_bytes / block_bytes(model)) {
        return FAIL(KVF_INVALID, "--kv-blocks asks for %s, and %s has %s free",
                    format_size(chosen * block_bytes(model)).text, facts->name,
                    format_size(spare_bytes).text);
    }
    *count = (uint32_t)chosen;
    return KVF_OK;
}

// A pool that is too small to go on beyond itself may do with shorter chunks. Those are a namespace
// of their own, so that is only for a length that was asked for.
static kvf_status shorten_chunks(struct cache_shape *shape, const struct engine *engine,
                                 const struct engine_params *params, uint32_t block_count)
{
    uint32_t resident = shape_resident_tokens(shape, block_count);
    if (resident >= params->max_model_len) {
        return KVF_OK;
    }
    if (!params->socket_path && shape_has_full_tables(shape)) {
        return FAIL(KVF_INVALID,
                    "the KV pool holds %u tokens, too few for one request of %u: raise "
                    "--kv-blocks, lower --max-model-len, or do without --no-store",
                    resident, params->max_model_len);
    }
    while (shape_least_blocks(shape) > block_count &&
           shape->chunk_tokens > MAX(TURN_KEY_MULTIPLE, shape->block_tokens)) {
        shape->chunk_tokens /= 2;
    }
    if (shape_least_blocks(shape) > block_count) {
        uint32_t least = cache_count_in_all_layers(&engine->model, shape_least_blocks(shape));
        return FAIL(KVF_INVALID,
                    "the KV pool holds %u tokens, too few for one request of %u, and too few to "
                    "stream the rest: raise --kv-blocks to %u or lower --max-model-len",
                    resident, params->max_model_len, least);
    }
    return KVF_OK;
}

static void announce(const struct engine *engine, const struct engine_params *params,
                     const struct device_facts *facts, uint64_t slabs_bytes)
{
    const struct model *model = &engine->model;
    const struct cache *cache = &model->cache;
    uint32_t resident = engine->facts.resident_tokens;
    char ranks[32] = "";
    if (params->rank_count > 1) {
        snprintf(ranks, sizeof ranks, "%u ranks, each on ", params->rank_count);
    }
    LOG_INFO("running %s on %s%s, with %s of %s KV for %u tokens", params->name, ranks, facts->name,
             format_size(cache->block_count * block_bytes(model)).text,
             model->has_fp8_kv ? "fp8" : dtype_name(model->dtype),
             cache->block_count / cache->shape.table_count * params->block_tokens);
    if (slabs_bytes > 0) {
        LOG_INFO("a request of more than %u tokens streams its older KV from the store, through "
                 "another %s of the device's memory",
                 resident, format_size(slabs_bytes).text);
    } else if (resident < engine->facts.max_model_len) {
        LOG_WARNING("requests may have %u tokens, which the KV pool holds, and not the model's %u",
                    resident, engine->facts.max_model_len);
    }
    if (cache->shape.chunk_tokens < KVF_MAX_CHUNK_TOKENS && params->socket_path) {
        LOG_WARNING("so small a pool stores chunks of %u tokens, which other engines do not share",
                    cache->shape.chunk_tokens);
    }
}

kvf_status engine_open_pool(struct engine *engine, const struct engine_params *params,
                            uint32_t max_rows)
{
    struct model *model = &engine->model;
    struct cache_shape *shape = &model->cache.shape;
    struct device_facts facts;
    uint32_t block_count = 0;
    TRY(describe_for_all(engine, &facts));
    TRY(count_blocks(engine, params, &facts, &block_count));
    if (!params->socket_path) {
        shape->chunk_tokens = shape->block_tokens; // nothing needs blocks behind a window
    }
    TRY(shorten_chunks(shape, engine, params, block_count));
    uint32_t resident = engine->facts.resident_tokens = shape_resident_tokens(shape, block_count);
    if (resident < 2) {
        return FAIL(KVF_INVALID,
                    "the KV pool holds %u tokens, too few for a request: raise --kv-blocks",
                    resident);
    }
    bool streams = params->socket_path && resident < engine->facts.max_model_len &&
                   block_count >= shape_least_blocks(shape);
    uint64_t slabs_bytes =
        streams ? cache_plan_slabs(model, block_count * block_bytes(model), max_rows) : 0;
    TRY(cache_allocate(model, block_count));
    if (model->share.rank == 0) {
        announce(engine, params, &facts, slabs_bytes);
    }
    engine->facts.token_bytes = cache_token_bytes(model);
    engine->facts.max_model_len = MIN(engine->facts.max_model_len, streams ? UINT32_MAX : resident);
    return KVF_OK;
}
