#include "engine/tiers/stream.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/status.h"

struct slab_load {
    struct stream *stream;
    uint32_t slab;
};

// As foreign work, which is how it learns the device's stream. Its failure is not the device's.
static const char *start_load(const void *arguments, void *device_stream)
{
    const struct slab_load *load = arguments;
    struct stream *stream = load->stream;
    const struct cache *cache = &stream->model->cache;
    uint32_t block_tokens = cache->shape.block_tokens;
    uint32_t first = stream->next_token;
    uint32_t end = MIN(first + cache->slabs.token_count, stream->far_count);
    for (uint32_t at = first; at < end; at += block_tokens) {
        stream->table[at / block_tokens] =
            (int32_t)((load->slab * cache->slabs.token_count + at - first) / block_tokens);
    }
    kvf_block_table table = {stream->table, end / block_tokens};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = stream->prompt, .tables = &table, .table_count = 1,
                 .first_token = first, .end_token = end, .first_layer = stream->next_layer,
                 .layer_count = 1, .stream = device_stream, .timeout_ms = stream->own->timeout_ms,
                 .flags = KVF_TRANSFER_AGAIN);
    stream->status = kvf_load(stream->own->slabs, &params, &stream->ops[load->slab]);
    stream->next_token = end < stream->far_count ? end : 0;
    stream->next_layer += end == stream->far_count;
    return NULL;
}

static void refill(struct stream *stream, uint32_t slab)
{
    const struct model *model = stream->model;
    const struct config *config = model->config;
    while (stream->next_layer < config->layer_count &&
           config->window_tokens[stream->next_layer] > 0) {
        stream->next_layer++;
    }
    if (stream->status == KVF_OK && stream->next_layer < config->layer_count) {
        struct slab_load load = {stream, slab};
        model->ops->queue(model->device, start_load, &load, sizeof load);
    }
}

static int32_t await_slab(void *context)
{
    struct stream *stream = context;
    uint32_t slab = stream->released_count % SLAB_COUNT;
    if (stream->status == KVF_OK) {
        stream->status = stream->ops[slab] ? kvf_op_wait(stream->ops[slab])
                                           : FAIL(KVF_DEVICE_ERROR, "the device has failed");
    }
    return stream->status == KVF_OK ? (int32_t)slab : NO_SLAB;
}

static void free_op(struct stream *stream, uint32_t slab)
{
    kvf_op_free(stream->ops[slab]);
    stream->ops[slab] = NULL;
}

static void release_slab(void *context)
{
    struct stream *stream = context;
    uint32_t slab = stream->released_count++ % SLAB_COUNT;
    free_op(stream, slab);
    refill(stream, slab);
}

static bool end_stream(void *context)
{
    struct stream *stream = context;
    if (stream->status != KVF_OK && log_is_due(&stream->complained_ns)) {
        LOG_WARNING("a long request's KV is recomputed from where the store lacks it, since %s; "
                    "/metrics counts these",
                    kvf_last_error());
    }
    for (uint32_t slab = 0; slab < SLAB_COUNT; slab++) {
        free_op(stream, slab);
    }
    kvf_prompt_free(stream->prompt);
    free(stream->table);
    return stream->status == KVF_OK;
}

struct far_keys stream_begin(struct stream *stream, const char *salt, const uint32_t *tokens,
                             uint32_t far_count)
{
    *stream =
        (struct stream){stream->own, stream->model, stream->complained_ns, .far_count = far_count};
    uint32_t block_count = far_count / stream->model->cache.shape.block_tokens;
    stream->table = malloc(block_count * sizeof *stream->table);
    stream->status = stream->table
                         ? rank_pages_extend(stream->own, &stream->prompt, salt, tokens, far_count)
                         : FAIL_NO_MEMORY();
    for (uint32_t slab = 0; slab < SLAB_COUNT; slab++) {
        refill(stream, slab);
    }
    return (struct far_keys){await_slab, release_slab, end_stream, stream};
}
