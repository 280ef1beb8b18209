#include "engine/tiers/pages.h"

#include <stdlib.h>

#include "base/status.h"

static uint64_t entry_bytes(const struct model *model)
{
    struct attention_shape shape = model_attention_shape(model, 0);
    return entry_stride_bytes(&shape, model->dtype);
}

// The engine keeps every block of a sliding layer, so to the store all layers have full attention.
static kvf_status create_namespace(struct rank_pages *own, const struct tiers_params *params,
                                   const struct model *model)
{
    kvf_layer_spec layers[MAX_MODEL_LAYERS];
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        layers[i] = KVF_INIT(kvf_layer_spec, .head_count = model->config->kv_head_count,
                             .entry_bytes = (uint32_t)entry_bytes(model));
    }
    kvf_namespace_params space =
        KVF_INIT(kvf_namespace_params, .name = params->name, .fingerprint = params->fingerprint,
                 .config_json = params->config_json, .dtype = dtype_name(model->dtype),
                 .layers = layers, .layer_count = model->config->layer_count);
    return kvf_namespace_create(&space, &own->space);
}

static kvf_status register_pages(struct rank_pages *own, const struct model *model)
{
    kvf_layer_pages *layers = calloc(model->config->layer_count, sizeof *layers);
    TRY(layers ? KVF_OK : FAIL_NO_MEMORY());
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        layers[i] = KVF_INIT(kvf_layer_pages, .layer = i, .first_head = model->share.kv_heads.first,
                             .head_count = model->share.kv_heads.count,
                             .block_count = model->cache.block_count,
                             .block_tokens = model->block_tokens, .part_count = 1);
        layers[i].parts[0] = (kvf_part){
            .base = cache_pages(&model->cache, i),
            .extent_bytes = model->cache.block_count * cache_page_bytes(model),
            .block_stride = cache_page_bytes(model),
            .token_stride = entry_bytes(model),
            .head_stride = model->block_tokens * entry_bytes(model),
            .entry_bytes = entry_bytes(model),
        };
    }
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = layers, .memory = facts.memory,
                                       .layer_count = model->config->layer_count);
    kvf_status status = kvf_pages_register(own->client, own->space, &params, &own->pages);
    free(layers);
    return status;
}

kvf_status rank_pages_open(struct rank_pages *own, const struct tiers_params *params,
                           const struct model *model)
{
    *own = (struct rank_pages){
        .timeout_ms = params->timeout_ms,
        .saves = share_is_first_replica(model->config, &model->share),
    };
    TRY(create_namespace(own, params, model));
    kvf_client_params client = KVF_INIT(kvf_client_params, .socket_path = params->socket_path,
                                        .store_flags = params->store_flags,
                                        .flags = params->store_flags ? KVF_CLIENT_EMBED : 0);
    TRY(kvf_client_open(&client, &own->client));
    return register_pages(own, model);
}

void rank_pages_close(struct rank_pages *own)
{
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
                           kvf_block_table table, kvf_op **op)
{
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = prompt, .tables = &table, .table_count = 1,
                 .first_token = move.first_token, .end_token = move.end_token,
                 .stored_tokens = move.stored_tokens, .timeout_ms = own->timeout_ms,
                 .flags = KVF_TRANSFER_UNORDERED | (move.is_by_layer ? KVF_TRANSFER_BY_LAYER : 0));
    return (move.is_load ? kvf_load : kvf_store)(own->pages, &params, op);
}
