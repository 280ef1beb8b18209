// Registration: proves that the strides describe what the namespace says, inside the caller's
// memory.
#include "connectors/transfer/pages.h"

#include <stdlib.h>

#include "base/params.h"
#include "base/status.h"
#include "connectors/client/client.h"
#include "connectors/transfer/mover.h"
#include "connectors/transfer/op.h"

enum {
    WIDEST_ACCESS_BYTES = 16
};

struct axis {
    const char *name;
    uint64_t stride;
    uint64_t count;
};

kvf_status kvf_rank_heads(uint32_t model_head_count, uint32_t rank_count, uint32_t rank,
                          uint32_t *first_head, uint32_t *head_count)
{
    if (model_head_count == 0 || rank >= rank_count) {
        return FAIL(KVF_INVALID, "there is no rank %u of %u over %u heads", rank, rank_count,
                    model_head_count);
    }
    if (model_head_count % rank_count != 0 && rank_count % model_head_count != 0) {
        return FAIL(KVF_INVALID, "%u KV heads cannot be shared evenly by %u ranks",
                    model_head_count, rank_count);
    }
    *first_head = (uint32_t)((uint64_t)rank * model_head_count / rank_count);
    *head_count = MAX(model_head_count / rank_count, 1);
    return KVF_OK;
}

static int by_stride(const void *a, const void *b)
{
    uint64_t first = ((const struct axis *)a)->stride;
    uint64_t second = ((const struct axis *)b)->stride;
    return (first > second) - (first < second);
}

// From the smallest stride up, each axis must step over all that the smaller ones reach.
static kvf_status check_strides(const kvf_part *part, const kvf_layer_pages *layer)
{
    struct axis axes[] = {{"block_stride", part->block_stride, layer->block_count},
                          {"token_stride", part->token_stride, layer->block_tokens},
                          {"head_stride", part->head_stride, layer->head_count}};
    qsort(axes, COUNT_OF(axes), sizeof *axes, by_stride);
    uint64_t reach = part->entry_bytes;
    for (const struct axis *axis = axes; axis < axes + COUNT_OF(axes); axis++) {
        uint64_t span = 0;
        if (axis->count > 1 && axis->stride < reach) {
            return FAIL(KVF_INVALID, "%s is %ju, so entries overlap: it must be at least %ju bytes",
                        axis->name, (uintmax_t)axis->stride, (uintmax_t)reach);
        }
        if (__builtin_mul_overflow(axis->stride, axis->count - 1, &span) ||
            __builtin_add_overflow(reach, span, &reach)) {
            return FAIL(KVF_INVALID, "%s is too large", axis->name);
        }
    }
    if (reach > part->extent_bytes) {
        return FAIL(KVF_INVALID, "the strides reach %ju bytes, but extent_bytes is %ju",
                    (uintmax_t)reach, (uintmax_t)part->extent_bytes);
    }
    return KVF_OK;
}

static kvf_status check_part(const kvf_layer_pages *layer, uint32_t index, uint32_t entry_bytes)
{
    const kvf_part *part = &layer->parts[index];
    if (!part->base || part->entry_bytes == 0 || part->entry_bytes > entry_bytes) {
        return FAIL(KVF_INVALID, "it needs a base, and entry_bytes from 1 to the namespace's %u",
                    entry_bytes);
    }
    for (const kvf_part *other = layer->parts; other < part; other++) {
        uintptr_t start = (uintptr_t)part->base;
        uintptr_t other_start = (uintptr_t)other->base;
        if (start < other_start + other->entry_bytes && other_start < start + part->entry_bytes) {
            return FAIL(KVF_INVALID, "it overlaps part %td", other - layer->parts);
        }
    }
    return check_strides(part, layer);
}

static kvf_status read_parts(const kvf_layer_pages *given, uint32_t entry_bytes,
                             struct kv_layer *layer)
{
    if (given->part_count == 0 || given->part_count > KVF_MAX_PARTS) {
        return FAIL(KVF_INVALID, "part_count is %u, and must be from 1 to %d", given->part_count,
                    KVF_MAX_PARTS);
    }
    *layer =
        (struct kv_layer){.part_count = given->part_count, .block_tokens = given->block_tokens};
    uint64_t bits = WIDEST_ACCESS_BYTES;
    for (uint32_t i = 0; i < given->part_count; i++) {
        if (check_part(given, i, entry_bytes) != KVF_OK) {
            return FAIL(KVF_INVALID, "part %u: %s", i, kvf_last_error());
        }
        // The stride of an axis of length 1 may be anything, and must not slow the kernels down.
        kvf_part *part = &layer->parts[i];
        *part = given->parts[i];
        part->block_stride *= given->block_count > 1;
        part->token_stride *= given->block_tokens > 1;
        part->head_stride *= given->head_count > 1;
        layer->entry_bytes += (uint32_t)part->entry_bytes;
        bits |= (uintptr_t)part->base | part->block_stride | part->token_stride |
                part->head_stride | part->entry_bytes;
    }
    layer->alignment = 1U << __builtin_ctzll(bits);
    if (layer->entry_bytes != entry_bytes) {
        return FAIL(KVF_INVALID, "its parts add up to %u bytes, but the namespace's entry has %u",
                    layer->entry_bytes, entry_bytes);
    }
    return KVF_OK;
}

static kvf_status read_heads(kvf_pages *pages, const kvf_layer_pages *given,
                             const struct layer *layer)
{
    if (given->head_count == 0 ||
        (uint64_t)given->first_head + given->head_count > layer->spec.head_count) {
        return FAIL(KVF_INVALID, "%u heads from head %u are not among the model's %u",
                    given->head_count, given->first_head, layer->spec.head_count);
    }
    struct group_heads *heads = &pages->heads[layer->group];
    if (heads->head_count > 0 &&
        (heads->first_head != given->first_head || heads->head_count != given->head_count)) {
        return FAIL(KVF_INVALID, "it has other heads than an earlier layer of its kind");
    }
    *heads = (struct group_heads){(uint16_t)given->first_head, (uint16_t)given->head_count};
    return KVF_OK;
}

static kvf_status read_table(kvf_pages *pages, const kvf_layer_pages *given, bool is_state)
{
    uint32_t required_tokens = is_state ? 1 : pages->space->opaque_block_tokens;
    if (given->table >= MAX_TABLES) {
        return FAIL(KVF_INVALID, "table is %u, and must be under %d", given->table, MAX_TABLES);
    }
    if (given->block_count == 0 || given->block_tokens == 0 ||
        (uint64_t)given->block_count * given->block_tokens > INT32_MAX) {
        return FAIL(KVF_INVALID, "block_count times block_tokens must be from 1 to %d", INT32_MAX);
    }
    if (required_tokens > 0 && given->block_tokens != required_tokens) {
        return FAIL(KVF_INVALID, "block_tokens is %u, and must be %u for opaque pages and state",
                    given->block_tokens, required_tokens);
    }
    struct table_shape *table = &pages->tables[given->table];
    if (table->block_tokens == 0) {
        *table = (struct table_shape){given->block_tokens, given->block_count, is_state};
    }
    if (table->block_tokens != given->block_tokens || table->is_state != is_state) {
        return FAIL(KVF_INVALID, "table %u also serves a layer with another kind or size of block",
                    given->table);
    }
    table->block_count = MIN(table->block_count, given->block_count);
    pages->table_count = MAX(pages->table_count, given->table + 1);
    return KVF_OK;
}

static kvf_status read_layer(kvf_pages *pages, const kvf_layer_pages *given, uint32_t index)
{
    pages->first_layer = index == 0 ? given->layer : pages->first_layer;
    if (given->layer >= pages->space->layer_count) {
        return FAIL(KVF_INVALID, "the namespace has only %u layers", pages->space->layer_count);
    }
    if (given->layer != pages->first_layer + index) {
        return FAIL(KVF_INVALID, "it stands where layer %u belongs", pages->first_layer + index);
    }
    const struct layer *layer = &pages->space->layers[given->layer];
    TRY(read_heads(pages, given, layer));
    TRY(read_table(pages, given, layer->spec.attention == KVF_ATTENTION_STATE));
    pages->layer_tables[index] = (uint8_t)given->table;
    return read_parts(given, layer->spec.entry_bytes, &pages->layers[index]);
}

static kvf_status read_layers(kvf_pages *pages, const kvf_pages_params *params)
{
    for (uint32_t i = 0; i < params->layer_count; i++) {
        kvf_layer_pages given;
        TRY(params_read(&given, sizeof given, params->layers, i, "layers"));
        if (read_layer(pages, &given, i) != KVF_OK) {
            return FAIL(KVF_INVALID, "layer %u: %s", given.layer, kvf_last_error());
        }
    }
    return KVF_OK;
}

static kvf_status find_device(const kvf_pages *pages, const struct kv_cuda *cuda, int *device)
{
    for (uint32_t i = 0; i < pages->layer_count; i++) {
        for (uint32_t part = 0; part < pages->layers[i].part_count; part++) {
            int found = -1;
            if (cuda->locate(pages->layers[i].parts[part].base, &found) != KVF_OK) {
                return FAIL(KVF_DEVICE_ERROR, "CUDA: %s", cuda->last_error());
            }
            if (found < 0 || (*device >= 0 && found != *device)) {
                return FAIL(KVF_INVALID, "layer %u: part %u is %s", pages->first_layer + i, part,
                            found < 0 ? "not in GPU memory"
                                      : "on another GPU than those before it");
            }
            *device = found;
        }
    }
    return KVF_OK;
}

static kvf_status set_up(kvf_pages *pages, const kvf_pages_params *params)
{
    TRY(read_layers(pages, params));
    const struct kv_cuda *cuda = NULL;
    int device = -1;
    if (params->memory == KVF_MEMORY_CUDA) {
        TRY(module_load("cuda", (const void **)&cuda));
        TRY(find_device(pages, cuda, &device));
    }
    return mover_find(pages->client, cuda, device, &pages->mover);
}

kvf_status kvf_pages_register(kvf_client *client, kvf_namespace *space,
                              const kvf_pages_params *params, kvf_pages **registered)
{
    kvf_pages_params own;
    TRY(PARAMS_READ(&own, params));
    if (!client || !space) {
        return FAIL(KVF_INVALID, "the %s is NULL", client ? "namespace" : "client");
    }
    if (client->flags & KVF_CLIENT_LOOKUP_ONLY) {
        return FAIL(KVF_INVALID, "a lookup-only client cannot register pages");
    }
    if (own.memory != KVF_MEMORY_HOST && own.memory != KVF_MEMORY_CUDA) {
        return FAIL(KVF_INVALID, "%d is no kind of memory", own.memory);
    }
    if (own.layer_count == 0 || own.layer_count > space->layer_count) {
        return FAIL(KVF_INVALID, "layer_count is %u, and must be from 1 to the namespace's %u",
                    own.layer_count, space->layer_count);
    }
    kvf_pages *pages = calloc(1, sizeof *pages + own.layer_count * sizeof *pages->layers);
    if (!pages) {
        return FAIL_NO_MEMORY();
    }
    pages->client = client;
    pages->space = space;
    pages->layer_count = own.layer_count;
    kvf_status status = set_up(pages, &own);
    if (status != KVF_OK) {
        free(pages);
        return status;
    }
    namespace_retain(space);
    *registered = pages;
    return KVF_OK;
}

void kvf_pages_free(kvf_pages *pages)
{
    if (!pages) {
        return;
    }
    pthread_mutex_lock(&pages->client->lock);
    ops_drain(pages->client, pages, KVF_CANCELLED);
    pthread_mutex_unlock(&pages->client->lock);
    kvf_namespace_free(pages->space);
    free(pages);
}
