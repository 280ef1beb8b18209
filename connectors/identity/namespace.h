// A namespace: what KV means, and the groups that its layers fall into.
#ifndef KVFERRY_CONNECTORS_IDENTITY_NAMESPACE_H
#define KVFERRY_CONNECTORS_IDENTITY_NAMESPACE_H

#include <stdatomic.h>

#include "kvstore/protocol.h"

struct layer {
    kvf_layer_spec spec;
    uint16_t group;
    uint16_t ordinal; // its place within the group
};

// Layers with one kind of attention, one window and one head count, in order of first appearance.
struct group {
    kvf_attention attention;
    uint32_t window_tokens;
    uint16_t *layers; // by ordinal, their indexes in the namespace
};

struct kvf_namespace {
    atomic_uint references;
    struct namespace_shape shape;
    kvf_digest geometry; // equal where the same pages can serve
    char *description;   // JSON, for the store to show
    uint32_t opaque_block_tokens;
    bool is_bfloat16;
    uint16_t groups_with[KVF_ATTENTION_STATE + 1]; // a bit for each group of that kind
    struct group groups[MAX_GROUPS];
    uint16_t grouped_layers[MAX_LAYERS]; // what the groups point into
    uint32_t layer_count;
    struct layer layers[];
};

kvf_namespace *namespace_retain(kvf_namespace *space);

// Of all layers and heads for that many tokens, raw and with no regard to windows.
uint64_t namespace_kv_bytes(const kvf_namespace *space, uint32_t token_count);

static inline const struct layer *namespace_layer(const kvf_namespace *space, uint32_t group,
                                                  uint32_t ordinal)
{
    return &space->layers[space->groups[group].layers[ordinal]];
}

// The first token that a sliding group needs in order to go on from `end_token`.
static inline uint32_t window_start(const struct group *group, uint32_t end_token)
{
    return end_token < group->window_tokens ? 0 : end_token - group->window_tokens + 1;
}

#endif
