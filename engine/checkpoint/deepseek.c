#include "engine/checkpoint/deepseek.h"

#include <string.h>

#include "base/status.h"
#include "engine/checkpoint/settings.h"

enum {
    DEFAULT_QUERY_RANK = 1536,
    DEFAULT_LATENT_DIM = 512,
    DEFAULT_PLAIN_DIM = 128, // of values too
    DEFAULT_ROPE_DIM = 64,
    MAX_SHARED_WIDTH = 1 << 24,
};

kvf_status deepseek_read_latents(const json_t *json, struct config *config)
{
    struct latent_sizes *latent = &config->latent;
    *latent = (struct latent_sizes){
        .dim = DEFAULT_LATENT_DIM,
        .query_rank = json_object_get(json, "q_lora_rank") ? 0 : DEFAULT_QUERY_RANK,
        .plain_dim = DEFAULT_PLAIN_DIM,
        .value_dim = DEFAULT_PLAIN_DIM,
    };
    config->rope_dim = DEFAULT_ROPE_DIM;
    TRY(setting_size(json, "kv_lora_rank", &latent->dim));
    TRY(setting_count(json, "q_lora_rank", &latent->query_rank));
    TRY(setting_size(json, "qk_nope_head_dim", &latent->plain_dim));
    TRY(setting_size(json, "v_head_dim", &latent->value_dim));
    TRY(setting_size(json, "qk_rope_head_dim", &config->rope_dim));
    config->kv_head_count = 1;
    config->head_dim = latent->dim + config->rope_dim;

    uint32_t all = latent->dim | latent->query_rank | latent->plain_dim | latent->value_dim;
    if ((all | config->rope_dim) % WIDTH_MULTIPLE != 0) {
        return FAIL(KVF_UNSUPPORTED,
                    "kv_lora_rank, q_lora_rank, qk_nope_head_dim, qk_rope_head_dim and v_head_dim "
                    "must be multiples of %d",
                    WIDTH_MULTIPLE);
    }
    if (latent->dim > MAX_LATENT_DIM || config->rope_dim > MAX_LATENT_ROPE_DIM ||
        MAX(latent->plain_dim, latent->value_dim) > MAX_HEAD_DIM) {
        return FAIL(KVF_UNSUPPORTED,
                    "kv_lora_rank goes up to %d, qk_rope_head_dim to %d, and qk_nope_head_dim and "
                    "v_head_dim to %d",
                    MAX_LATENT_DIM, MAX_LATENT_ROPE_DIM, MAX_HEAD_DIM);
    }
    const json_t *interleaves = json_object_get(json, "rope_interleave");
    if (interleaves && !json_is_true(interleaves)) {
        return FAIL(KVF_UNSUPPORTED, "a rope_interleave that is not true is not supported");
    }
    return KVF_OK;
}

static kvf_status expect_text(const json_t *json, const char *key, const char *expected)
{
    const char *given = expected;
    TRY(setting_text(json, key, &given));
    if (strcmp(given, expected) != 0) {
        return FAIL(KVF_UNSUPPORTED, "the %s '%s' is not supported for this model_type: %s is", key,
                    given, expected);
    }
    return KVF_OK;
}

static kvf_status read_groups(const json_t *json, struct routing *routing)
{
    routing->group_count = 0;
    routing->chosen_group_count = 0;
    TRY(setting_size(json, "n_group", &routing->group_count));
    return setting_size(json, "topk_group", &routing->chosen_group_count);
}

// DeepSeek's own code and transformers disagree on what norm_topk_prob does here.
static kvf_status read_softmax_router(const json_t *json, struct routing *routing)
{
    TRY(expect_text(json, "scoring_func", "softmax"));
    TRY(setting_switch(json, "norm_topk_prob", &routing->normalises));
    if (routing->normalises) {
        return FAIL(KVF_UNSUPPORTED, "norm_topk_prob is not supported for this model_type");
    }
    const char *method = "greedy";
    TRY(setting_text(json, "topk_method", &method));
    if (strcmp(method, "group_limited_greedy") == 0) {
        return read_groups(json, routing);
    }
    if (strcmp(method, "greedy") != 0) {
        return FAIL(KVF_UNSUPPORTED,
                    "the topk_method '%s' is not supported for this model_type: greedy and "
                    "group_limited_greedy are",
                    method);
    }
    return KVF_OK;
}

static kvf_status read_sigmoid_router(const json_t *json, struct routing *routing)
{
    TRY(expect_text(json, "scoring_func", "sigmoid"));
    TRY(expect_text(json, "topk_method", "noaux_tc"));
    routing->has_sigmoid = true;
    routing->group_rank_count = 2;
    routing->normalises = !json_object_get(json, "norm_topk_prob");
    TRY(setting_switch(json, "norm_topk_prob", &routing->normalises));
    return read_groups(json, routing);
}

static kvf_status check_routing(const struct routing *routing)
{
    if (routing->expert_count > MAX_EXPERTS || routing->chosen_count > MAX_CHOSEN_EXPERTS) {
        return FAIL(KVF_UNSUPPORTED, "n_routed_experts goes up to %d and num_experts_per_tok to %d",
                    MAX_EXPERTS, MAX_CHOSEN_EXPERTS);
    }
    uint32_t group_size = routing->expert_count / routing->group_count;
    if (routing->expert_count % routing->group_count != 0 ||
        group_size < routing->group_rank_count) {
        return FAIL(KVF_CORRUPT, "n_group must divide n_routed_experts into groups of %u or more",
                    routing->group_rank_count);
    }
    if (routing->chosen_group_count > routing->group_count) {
        return FAIL(KVF_CORRUPT, "topk_group is more than n_group");
    }
    if (routing->chosen_count > routing->chosen_group_count * group_size) {
        return FAIL(KVF_CORRUPT, "num_experts_per_tok is more than the %u experts to choose from",
                    routing->chosen_group_count * group_size);
    }
    return KVF_OK;
}

static kvf_status read_widths(const json_t *json, struct expert_sizes *experts)
{
    uint32_t shared_count = 0;
    TRY(setting_size(json, "moe_intermediate_size", &experts->width));
    TRY(setting_size(json, "n_shared_experts", &shared_count));
    if (experts->width % WIDTH_MULTIPLE != 0) {
        return FAIL(KVF_UNSUPPORTED, "moe_intermediate_size must be a multiple of %d",
                    WIDTH_MULTIPLE);
    }
    if ((uint64_t)shared_count * experts->width > MAX_SHARED_WIDTH) {
        return FAIL(KVF_UNSUPPORTED, "n_shared_experts times moe_intermediate_size goes up to %d",
                    MAX_SHARED_WIDTH);
    }
    experts->shared_width = shared_count * experts->width;
    return KVF_OK;
}

kvf_status deepseek_read_experts(const json_t *json, enum router router, struct config *config)
{
    uint32_t dense_count = 0;
    TRY(setting_count(json, "first_k_dense_replace", &dense_count));
    if (dense_count >= config->layer_count) {
        return KVF_OK;
    }
    uint32_t period = 1;
    TRY(setting_count(json, "moe_layer_freq", &period));
    if (period != 1) {
        return FAIL(KVF_UNSUPPORTED, "a moe_layer_freq of %u is not supported: 1 is", period);
    }
    config->experts.layer_count = config->layer_count - dense_count;
    TRY(read_widths(json, &config->experts));

    struct routing *routing = &config->experts.routing;
    *routing = (struct routing){
        .group_count = 1, .chosen_group_count = 1, .group_rank_count = 1, .scale = 1};
    TRY(setting_size(json, "n_routed_experts", &routing->expert_count));
    TRY(setting_size(json, "num_experts_per_tok", &routing->chosen_count));
    TRY(setting_number(json, "routed_scaling_factor", &routing->scale));
    TRY(router == ROUTER_SIGMOID ? read_sigmoid_router(json, routing)
                                 : read_softmax_router(json, routing));
    return check_routing(routing);
}
