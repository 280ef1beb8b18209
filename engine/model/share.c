#include "engine/model/share.h"

#include <stdio.h>

#include "base/status.h"
#include "transport/collectives/collective.h"

static uint32_t least_mlp_width(const struct config *config)
{
    const struct expert_sizes *experts = &config->experts;
    return experts->layer_count ? MIN(config->mlp_width, experts->width) : config->mlp_width;
}

static bool divides(const struct config *config, uint32_t rank_count)
{
    return config->head_count % rank_count == 0 &&
           (config->kv_head_count % rank_count == 0 || rank_count % config->kv_head_count == 0) &&
           rank_count <= MIN(least_mlp_width(config) / WIDTH_MULTIPLE, config->vocabulary_size);
}

kvf_status share_check(const struct config *config, uint32_t rank_count)
{
    if (divides(config, rank_count)) {
        return KVF_OK;
    }
    struct buffer sizes = {0};
    for (uint32_t count = 2; count <= MAX_RANKS; count++) {
        if (divides(config, count)) {
            buffer_printf(&sizes, ", %u", count);
        }
    }
    char parts[64];
    if (config->latent.dim) {
        snprintf(parts, sizeof parts, "an MLP %u wide", least_mlp_width(config));
    } else {
        snprintf(parts, sizeof parts, "%u KV heads", config->kv_head_count);
    }
    set_last_error("--tp %u cannot divide %u heads and %s: this model takes 1%s", rank_count,
                   config->head_count, parts, sizes.data ? (const char *)sizes.data : "");
    buffer_free(&sizes);
    return KVF_INVALID;
}

static struct range part_of_width(uint32_t width, uint32_t rank, uint32_t rank_count)
{
    uint64_t units = width / WIDTH_MULTIPLE;
    uint32_t first = (uint32_t)(units * rank / rank_count) * WIDTH_MULTIPLE;
    uint32_t end = (uint32_t)(units * (rank + 1) / rank_count) * WIDTH_MULTIPLE;
    return (struct range){first, end - first};
}

// A gather wants equal parts, so the last rank's part of the vocabulary may overlap the one before.
struct share share_of(const struct config *config, uint32_t rank, uint32_t rank_count)
{
    uint32_t heads = config->head_count / rank_count;
    uint32_t tokens =
        (uint32_t)MIN(round_up(divide_up(config->vocabulary_size, rank_count), WIDTH_MULTIPLE),
                      config->vocabulary_size);
    struct share share = {
        .rank = rank,
        .rank_count = rank_count,
        .heads = {rank * heads, heads},
        .mlp = part_of_width(config->mlp_width, rank, rank_count),
        .expert = part_of_width(config->experts.width, rank, rank_count),
        .shared_experts = part_of_width(config->experts.shared_width, rank, rank_count),
        .vocabulary = {MIN(rank * tokens, config->vocabulary_size - tokens), tokens},
    };
    kvf_status status = kvf_rank_heads(config->kv_head_count, rank_count, rank,
                                       &share.kv_heads.first, &share.kv_heads.count);
    ASSERT(status == KVF_OK);
    return share;
}

bool share_is_first_replica(const struct config *config, const struct share *share)
{
    return share->rank % MAX(share->rank_count / config->kv_head_count, 1) == 0;
}
