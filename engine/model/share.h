// The part of a model that one tensor-parallel rank computes.
#ifndef KVFERRY_ENGINE_MODEL_SHARE_H
#define KVFERRY_ENGINE_MODEL_SHARE_H

#include "engine/checkpoint/config.h"

struct range {
    uint32_t first;
    uint32_t count;
};

struct share {
    uint32_t rank;
    uint32_t rank_count;
    struct range heads;
    struct range kv_heads;
    struct range mlp;
    struct range expert; // of the width of each routed one
    struct range shared_experts;
    struct range vocabulary;
};

// Fails for a count of ranks that cannot divide this model, and names those that can.
kvf_status share_check(const struct config *config, uint32_t rank_count);
struct share share_of(const struct config *config, uint32_t rank, uint32_t rank_count);

// Whether no rank before it has the same KV heads.
bool share_is_first_replica(const struct config *config, const struct share *share);

#endif
