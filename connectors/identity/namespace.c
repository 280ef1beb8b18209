#include "connectors/identity/namespace.h"

#include <math.h>
#include <stdlib.h>

#include "base/params.h"
#include "base/status.h"
#include "connectors/identity/model_config.h"

#define MAX_ENTRY_BYTES (64 * KIB)
#define MAX_STATE_BYTES (256 * MIB)
#define MAX_SHARD_BYTES (1000 * MIB)

enum {
    MAX_TEXT_BYTES = 1024
};

static const char *const attention_names[] = {"full", "sliding", "state"};

static kvf_status check_dtype(const char *dtype)
{
    static const char *const known[] = {"bfloat16", "float16",  "float32",
                                        "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"};
    for (size_t i = 0; dtype && i < COUNT_OF(known); i++) {
        if (strcmp(dtype, known[i]) == 0) {
            return KVF_OK;
        }
    }
    return FAIL(KVF_INVALID,
                "dtype '%s' is none of bfloat16, float16, float32, fp8_e4m3, fp8_e5m2, fp8_ds_mla",
                dtype ? dtype : "");
}

static kvf_status check_text(const char *text, const char *what)
{
    json_t *valid = json_string(text);
    json_decref(valid);
    if (!valid || strlen(text) > MAX_TEXT_BYTES) {
        return FAIL(KVF_INVALID, "%s must be UTF-8 of at most %d bytes", what, MAX_TEXT_BYTES);
    }
    return KVF_OK;
}

static kvf_status check_params(const kvf_namespace_params *params)
{
    if (digest_is_zero(&params->fingerprint)) {
        return FAIL(KVF_INVALID, "the fingerprint is not set: a name or a path is no identity");
    }
    if (params->layer_count == 0 || params->layer_count > MAX_LAYERS) {
        return FAIL(KVF_INVALID, "layer_count is %u, and must be from 1 to %d", params->layer_count,
                    MAX_LAYERS);
    }
    if (params->chunk_tokens > KVF_MAX_CHUNK_TOKENS) {
        return FAIL(KVF_INVALID, "chunk_tokens is %u, and the most is %d", params->chunk_tokens,
                    KVF_MAX_CHUNK_TOKENS);
    }
    if (params->opaque_block_tokens > 0 &&
        (*params->opaque_layout == '\0' ||
         params->chunk_tokens % params->opaque_block_tokens != 0)) {
        return FAIL(KVF_INVALID,
                    "opaque_block_tokens needs an opaque_layout, and must divide "
                    "chunk_tokens (%u)",
                    params->chunk_tokens);
    }
    TRY(check_text(params->name, "name"));
    TRY(check_text(params->opaque_layout, "opaque_layout"));
    return check_dtype(params->dtype);
}

static kvf_status check_layer(const kvf_layer_spec *spec, const kvf_namespace_params *params)
{
    bool is_state = spec->attention == KVF_ATTENTION_STATE;
    uint64_t most_bytes = is_state ? MAX_STATE_BYTES : MAX_ENTRY_BYTES;
    if ((uint32_t)spec->attention > KVF_ATTENTION_STATE) {
        return FAIL(KVF_INVALID, "%d is no kind of attention", spec->attention);
    }
    if (spec->attention == KVF_ATTENTION_SLIDING ? spec->window_tokens < 2
                                                 : spec->window_tokens != 0) {
        return FAIL(KVF_INVALID, "window_tokens is %u: a sliding layer needs 2 or more, others 0",
                    spec->window_tokens);
    }
    if (spec->head_count == 0 || spec->head_count > MAX_HEADS) {
        return FAIL(KVF_INVALID, "head_count is %u, and must be from 1 to %d", spec->head_count,
                    MAX_HEADS);
    }
    if (spec->entry_bytes == 0 || spec->entry_bytes > most_bytes) {
        return FAIL(KVF_INVALID, "entry_bytes is %u, and must be from 1 to %ju", spec->entry_bytes,
                    (uintmax_t)most_bytes);
    }
    if (is_state && *params->opaque_layout == '\0') {
        return FAIL(KVF_INVALID, "a state layer needs an opaque_layout");
    }
    if (!isfinite(spec->key_scale) || !isfinite(spec->value_scale)) {
        return FAIL(KVF_INVALID, "a scale is not a finite number");
    }
    return KVF_OK;
}

static kvf_status join_group(kvf_namespace *space, struct layer *layer)
{
    const kvf_layer_spec *spec = &layer->spec;
    struct namespace_shape *shape = &space->shape;
    uint16_t index = 0;
    while (index < shape->group_count &&
           (space->groups[index].attention != spec->attention ||
            space->groups[index].window_tokens != spec->window_tokens ||
            shape->groups[index].head_count != spec->head_count)) {
        index++;
    }
    if (index == MAX_GROUPS) {
        return FAIL(KVF_UNSUPPORTED,
                    "the layers have more than %d combinations of attention, "
                    "window and head count",
                    MAX_GROUPS);
    }
    if (index == shape->group_count) {
        shape->group_count++;
        shape->groups[index] =
            (struct group_shape){(uint16_t)spec->attention, (uint16_t)spec->head_count, 0, 0};
        space->groups[index] = (struct group){spec->attention, spec->window_tokens, NULL};
        space->groups_with[spec->attention] |= (uint16_t)(1U << index);
    }
    layer->group = index;
    layer->ordinal = shape->groups[index].layer_count++;
    return KVF_OK;
}

static kvf_status read_layers(kvf_namespace *space, const kvf_namespace_params *params)
{
    for (uint32_t i = 0; i < space->layer_count; i++) {
        kvf_layer_spec *spec = &space->layers[i].spec;
        TRY(params_read(spec, sizeof *spec, params->layers, i, "layers"));
        if (check_layer(spec, params) != KVF_OK) {
            return FAIL(KVF_INVALID, "layer %u: %s", i, kvf_last_error());
        }
        spec->key_scale = spec->key_scale == 0 ? 1 : spec->key_scale;
        spec->value_scale = spec->value_scale == 0 ? 1 : spec->value_scale;
        TRY(join_group(space, &space->layers[i]));
    }
    uint16_t *next = space->grouped_layers;
    for (uint32_t i = 0; i < space->shape.group_count; i++) {
        space->groups[i].layers = next;
        next += space->shape.groups[i].layer_count;
    }
    for (uint32_t i = 0; i < space->layer_count; i++) {
        space->groups[space->layers[i].group].layers[space->layers[i].ordinal] = (uint16_t)i;
    }
    return KVF_OK;
}

// A shard must fit in a slab of the store's pool, with room for its directory and padding.
static kvf_status check_shard_sizes(const kvf_namespace *space)
{
    uint64_t bytes[MAX_GROUPS] = {0};
    for (const struct layer *layer = space->layers; layer < space->layers + space->layer_count;
         layer++) {
        uint64_t entries =
            layer->spec.attention == KVF_ATTENTION_STATE ? 1 : space->shape.chunk_tokens;
        bytes[layer->group] += entries * layer->spec.entry_bytes;
        if (bytes[layer->group] > MAX_SHARD_BYTES) {
            return FAIL(KVF_UNSUPPORTED, "one head of a chunk exceeds %ju MiB over its layers",
                        (uintmax_t)(MAX_SHARD_BYTES / MIB));
        }
    }
    return KVF_OK;
}

static kvf_digest hash_geometry(const kvf_namespace *space, const kvf_namespace_params *params)
{
    struct hasher hasher = hasher_start("kvferry geometry 1");
    hasher_add_text(&hasher, params->dtype);
    hasher_add_text(&hasher, params->opaque_layout);
    hasher_add_u32(&hasher, params->opaque_block_tokens);
    hasher_add_u32(&hasher, params->chunk_tokens);
    for (uint32_t i = 0; i < space->layer_count; i++) {
        const kvf_layer_spec *spec = &space->layers[i].spec;
        uint32_t fields[] = {spec->attention, spec->window_tokens, spec->head_count,
                             spec->entry_bytes};
        hasher_add(&hasher, fields, sizeof fields);
    }
    return hasher_finish(&hasher);
}

static kvf_digest hash_scales(const kvf_namespace *space)
{
    struct hasher hasher = hasher_start("kvferry scales 1");
    for (uint32_t i = 0; i < space->layer_count; i++) {
        float scales[] = {space->layers[i].spec.key_scale, space->layers[i].spec.value_scale};
        hasher_add(&hasher, scales, sizeof scales);
    }
    return hasher_finish(&hasher);
}

static json_t *describe_groups(const kvf_namespace *space)
{
    json_t *groups = json_array();
    for (uint32_t i = 0; i < space->shape.group_count; i++) {
        const struct group_shape *shape = &space->shape.groups[i];
        json_int_t head_bytes = 0;
        for (uint32_t ordinal = 0; ordinal < shape->layer_count; ordinal++) {
            head_bytes += namespace_layer(space, i, ordinal)->spec.entry_bytes;
        }
        json_array_append_new(groups, json_pack("{ss si si si sI}", "attention",
                                                attention_names[shape->attention], "window_tokens",
                                                (int)space->groups[i].window_tokens, "heads",
                                                shape->head_count, "layers", shape->layer_count,
                                                "token_bytes", head_bytes * shape->head_count));
    }
    return groups;
}

// Everything in the id shows here, so that `stat` can always say how two namespaces differ.
static char *describe(const kvf_namespace *space, const kvf_namespace_params *params,
                      const kvf_digest *scales, const kvf_digest *config_digest, json_t *config)
{
    json_t *root = json_pack(
        "{ss ss ss si so ss ss si ss ss sO}", "name", params->name, "fingerprint",
        digest_to_hex(&params->fingerprint).text, "dtype", params->dtype, "chunk_tokens",
        (int)params->chunk_tokens, "groups", describe_groups(space), "scales_digest",
        digest_to_hex(scales).text, "opaque_layout", params->opaque_layout, "opaque_block_tokens",
        (int)params->opaque_block_tokens, "layers_digest", digest_to_hex(&space->geometry).text,
        "config_digest", digest_to_hex(config_digest).text, "config", config);
    if (root && json_dumpb(root, NULL, 0, JSON_COMPACT) >= MAX_DESCRIPTION_BYTES) {
        json_object_del(root, "config");
    }
    char *text = root ? json_dumps(root, JSON_COMPACT) : NULL;
    json_decref(root);
    return text;
}

static kvf_status identify(kvf_namespace *space, const kvf_namespace_params *params)
{
    TRY(check_shard_sizes(space));
    json_t *config = NULL;
    TRY(model_config_read(params->config_json, strncmp(params->dtype, "fp8", strlen("fp8")) == 0,
                          &config));
    struct hasher hasher = hasher_start("kvferry config 1");
    model_config_hash(config, &hasher);
    kvf_digest config_digest = hasher_finish(&hasher);
    kvf_digest scales = hash_scales(space);
    space->geometry = hash_geometry(space, params);
    space->is_bfloat16 = strcmp(params->dtype, "bfloat16") == 0;

    kvf_digest parts[] = {params->fingerprint, space->geometry, scales, config_digest};
    hasher = hasher_start("kvferry namespace 1");
    hasher_add(&hasher, parts, sizeof parts);
    space->shape.id = hasher_finish(&hasher);
    space->description = describe(space, params, &scales, &config_digest, config);
    json_decref(config);
    return space->description ? KVF_OK : FAIL_NO_MEMORY();
}

kvf_status kvf_namespace_create(const kvf_namespace_params *params, kvf_namespace **created)
{
    kvf_namespace_params own;
    TRY(PARAMS_READ(&own, params));
    own.name = own.name ? own.name : "";
    own.opaque_layout = own.opaque_layout ? own.opaque_layout : "";
    own.chunk_tokens = own.chunk_tokens > 0 ? own.chunk_tokens : KVF_MAX_CHUNK_TOKENS;
    TRY(check_params(&own));

    kvf_namespace *space = calloc(1, sizeof *space + own.layer_count * sizeof *space->layers);
    if (!space) {
        return FAIL_NO_MEMORY();
    }
    space->references = 1;
    space->layer_count = own.layer_count;
    space->shape.chunk_tokens = own.chunk_tokens;
    space->opaque_block_tokens = own.opaque_block_tokens;
    kvf_status status = read_layers(space, &own);
    status = status == KVF_OK ? identify(space, &own) : status;
    if (status != KVF_OK) {
        free(space);
        return status;
    }
    *created = space;
    return KVF_OK;
}

void kvf_namespace_id(const kvf_namespace *space, kvf_digest *id)
{
    *id = space->shape.id;
}

kvf_namespace *namespace_retain(kvf_namespace *space)
{
    space->references++;
    return space;
}

void kvf_namespace_free(kvf_namespace *space)
{
    if (space && --space->references == 0) {
        free(space->description);
        free(space);
    }
}

uint64_t namespace_kv_bytes(const kvf_namespace *space, uint32_t token_count)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < space->layer_count && token_count > 0; i++) {
        const kvf_layer_spec *layer = &space->layers[i].spec;
        uint64_t entries = layer->attention == KVF_ATTENTION_STATE ? 1 : token_count;
        bytes += entries * layer->head_count * layer->entry_bytes;
    }
    return bytes;
}
