// What a model's tokens cost: multiplications in an average layer, weighted by how long they take.
#include "engine/model/model.h"

static double attention_weight_count(const struct config *config)
{
    const struct latent_sizes *latent = &config->latent;
    double width = config->width;
    double heads = config->head_count;
    if (!latent->dim) {
        return 2 * width * (heads + config->kv_head_count) * config->head_dim;
    }
    double query_width = heads * (latent->plain_dim + config->rope_dim);
    double queries =
        latent->query_rank ? (width + query_width) * latent->query_rank : width * query_width;
    double up = heads * (latent->plain_dim + latent->value_dim) * latent->dim;
    return queries + width * config->head_dim + up + heads * latent->value_dim * width;
}

// Those that one token meets, in an average layer.
static double mlp_weight_count(const struct config *config)
{
    const struct expert_sizes *experts = &config->experts;
    double chosen_width =
        experts->shared_width + (double)experts->routing.chosen_count * experts->width;
    double routed = 3 * chosen_width + experts->routing.expert_count;
    double routed_share = (double)experts->layer_count / config->layer_count;
    return config->width * (routed_share * routed + (1 - routed_share) * 3 * config->mlp_width);
}

// Attention reaches about half the rate of a matrix product. A window counts as always full.
struct costs model_costs(const struct config *config)
{
    uint32_t value_dim = config->latent.dim ? config->latent.dim : config->head_dim;
    double pair = 2.0 * config->head_count * (config->head_dim + value_dim) / config->layer_count;
    struct costs costs = {.token_work = attention_weight_count(config) + mlp_weight_count(config)};
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        costs.token_work += pair * config->window_tokens[layer];
        costs.pair_work += config->window_tokens[layer] == 0 ? pair : 0;
    }
    return costs;
}
