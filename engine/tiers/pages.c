#include "engine/tiers/pages.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

static const char *name_kv_dtype(const struct model *model)
{
    return !model->has_fp8_kv                           ? dtype_name(model->dtype)
           : model_attention_shape(model, 0).latent_dim ? "fp8_ds_mla"
                                                        : "fp8_e4m3";
}

// An fp8 dtype does not say what the KV was computed in, so the config is made to.
static kvf_status write_config(const struct tiers_params *params, const struct model *model,
                               struct buffer *config)
{
    buffer_printf(config, "{");
    if (model->has_fp8_kv) {
        buffer_printf(config, "\"kvferry_computed_in\": \"%s\", ", dtype_name(model->dtype));
    }
    buffer_printf(config, "%s", strchr(params->config_json, '{') + 1);
    return config->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status create_namespace(struct rank_pages *own, const struct tiers_params *params,
                                   const struct model *model)
{
    const struct cache *cache = &model->cache;
    kvf_layer_spec layers[MAX_MODEL_LAYERS];
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        uint32_t window = cache->shape.window_tokens[cache->tables[i]];
        layers[i] = KVF_INIT(kvf_layer_spec,
                             .attention = window ? KVF_ATTENTION_SLIDING : KVF_ATTENTION_FULL,
                             .window_tokens = window, .head_count = model->config->kv_head_count,
                             .entry_bytes = cache_entry_bytes(model));
    }
    struct buffer config = {0};
    kvf_status status = write_config(params, model, &config);
    kvf_namespace_params space = KVF_INIT(
        kvf_namespace_params, .name = params->name, .fingerprint = params->fingerprint,
        .config_json = config.data, .dtype = name_kv_dtype(model), .layers = layers,
        .layer_count = model->config->layer_count, .chunk_tokens = cache->shape.chunk_tokens);
    status = status == KVF_OK ? kvf_namespace_create(&space, &own->space) : status;
    buffer_free(&config);
    return status;
}

static kvf_layer_pages describe_pages(const struct model *model, char *pages, uint32_t block_count)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    kvf_layer_pages layer =
        KVF_INIT(kvf_layer_pages, .first_head = model->share.kv_heads.first,
                 .head_count = model->share.kv_heads.count, .block_count = block_count,
                 .block_tokens = shape.block_tokens);
    const uint64_t part_bytes[] = {entry_stride_bytes(&shape, model->dtype),
                                   scales_apart_bytes(&shape)};
    uint64_t offset = 0;
    for (size_t i = 0; i < COUNT_OF(part_bytes) && part_bytes[i] > 0; i++) {
        layer.parts[layer.part_count++] = (kvf_part){
            .base = pages + offset,
            .extent_bytes = block_count * cache_page_bytes(model) - offset,
            .block_stride = cache_page_bytes(model),
            .token_stride = part_bytes[i],
            .head_stride = tile_bytes(&shape, model->dtype),
            .entry_bytes = part_bytes[i],
        };
        offset += shape.block_tokens * part_bytes[i];
    }
    return layer;
}

static kvf_status register_pages(struct rank_pages *own, const struct model *model, bool are_slabs)
{
    const struct cache *cache = &model->cache;
    kvf_layer_pages *layers = calloc(model->config->layer_count, sizeof *layers);
    TRY(layers ? KVF_OK : FAIL_NO_MEMORY());
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        layers[i] = are_slabs
                        ? describe_pages(model, cache->slabs.pages, cache_count_slab_blocks(cache))
                        : describe_pages(model, cache_pages(cache, i), cache->block_count);
        layers[i].layer = i;
        layers[i].table = are_slabs ? 0 : cache->tables[i];
    }
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = layers, .memory = facts.memory,
                                       .layer_count = model->config->layer_count);
    kvf_status status =
        kvf_pages_register(own->client, own->space, &params, are_slabs ? &own->slabs : &own->pages);
    free(layers);
    return status;
}

kvf_status rank_pages_open(struct rank_pages *own, const struct tiers_params *params,
                           const struct model *model)
{
    *own = (struct rank_pages){
        .table_count = model->cache.shape.table_count,
        .timeout_ms = params->timeout_ms,
        .saves = share_is_first_replica(model->config, &model->share),
    };
    TRY(create_namespace(own, params, model));
    kvf_client_params client = KVF_INIT(kvf_client_params, .socket_path = params->socket_path,
                                        .store_flags = params->store_flags,
                                        .flags = params->store_flags ? KVF_CLIENT_EMBED : 0);
    TRY(kvf_client_open(&client, &own->client));
    TRY(register_pages(own, model, false));
    return model->cache.slabs.pages ? register_pages(own, model, true) : KVF_OK;
}

void rank_pages_close(struct rank_pages *own)
{
    kvf_pages_free(own->slabs);
    kvf_pages_free(own->pages);
    kvf_client_close(own->client);
    kvf_namespace_free(own->space);
}

kvf_status rank_pages_extend(const struct rank_pages *own, kvf_prompt **prompt, const char *salt,
                             const uint32_t *tokens, uint32_t token_count)
{
    if (!*prompt) {
        TRY(kvf_prompt_create(own->space, &KVF_INIT(kvf_prompt_params, .salt = salt), prompt));
    }
    uint32_t length = kvf_prompt_length(*prompt);
    return kvf_prompt_append(*prompt, tokens + length, token_count - length);
}

// The scheduler hands over only blocks that no step in flight writes to, so no transfer has to
// wait for the device's stream. That holds on every rank, since a step ends with a sum of all.
kvf_status rank_pages_move(const struct rank_pages *own, struct move move, kvf_prompt *prompt,
                           struct block_tables tables, kvf_op **op)
{
    kvf_block_table each[MAX_BLOCK_TABLES];
    for (uint32_t i = 0; i < own->table_count; i++) {
        each[i] = (kvf_block_table){tables.blocks + i * tables.stride, tables.count};
    }
    kvf_transfer_params params = KVF_INIT(
        kvf_transfer_params, .prompt = prompt, .tables = each, .table_count = own->table_count,
        .first_token = move.first_token, .end_token = move.end_token,
        .stored_tokens = move.stored_tokens, .timeout_ms = own->timeout_ms,
        .flags = KVF_TRANSFER_UNORDERED | (move.is_by_layer ? KVF_TRANSFER_BY_LAYER : 0) |
                 (move.waits_for_room ? KVF_TRANSFER_WAIT_FOR_ROOM : 0));
    return (move.is_load ? kvf_load : kvf_store)(own->pages, &params, op);
}
