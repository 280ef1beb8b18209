#include "tests/support/model_experts.h"

#include <math.h>
#include <string.h>

#include "tests/support/model_reference.h"

#define LEAST_GAP 1e-4 // between ranks; any less, and float32 might order them differently

// Sorts them, and tells whether it is beyond doubt which are the best `kept`.
static bool rank_clearly(struct ranked_token *ranked, size_t count, size_t kept)
{
    reference_sort(ranked, count);
    double gap = kept < count ? ranked[kept - 1].logit - ranked[kept].logit : 0;
    return gap == 0 || gap > LEAST_GAP;
}

static void find_scores(const struct expert_layer *layer, const float *row, double *scores)
{
    const struct routing *routing = &rig.params.routing;
    size_t width = rig.params.width;
    double sum = 0;
    for (size_t i = 0; i < routing->expert_count; i++) {
        scores[i] = exp(reference_dot(row, layer->router.values + i * width, width));
        sum += scores[i];
    }
    for (size_t i = 0; i < routing->expert_count; i++) {
        scores[i] /= routing->has_sigmoid ? 1 + scores[i] : sum;
    }
}

// Puts the chosen experts first, or returns false for a near tie.
static bool choose(const float *biases, const double *scores, struct ranked_token *chosen)
{
    const struct routing *routing = &rig.params.routing;
    uint32_t size = routing->expert_count / routing->group_count;
    struct ranked_token experts[MAX_EXPERTS] = {0};
    struct ranked_token groups[MAX_EXPERTS] = {0};
    for (uint32_t i = 0; i < routing->expert_count; i++) {
        experts[i] = (struct ranked_token){scores[i] + (biases ? biases[i] : 0), i};
    }
    for (uint32_t group = 0; group < routing->group_count; group++) {
        reference_sort(experts + group * size, size);
        groups[group].token = group;
        for (size_t i = 0; i < routing->group_rank_count; i++) {
            groups[group].logit += experts[group * size + i].logit;
        }
    }
    bool is_clear = rank_clearly(groups, routing->group_count, routing->chosen_group_count);
    for (size_t i = 0; i < routing->chosen_group_count; i++) {
        memcpy(chosen + i * size, experts + groups[i].token * size, size * sizeof *experts);
    }
    return rank_clearly(chosen, routing->chosen_group_count * size, routing->chosen_count) &&
           is_clear;
}

static void add_expert(const struct expert_layer *layer, uint32_t expert, const float *row,
                       double factor, double *sums)
{
    size_t width = rig.params.width;
    size_t inner = rig.params.expert_width;
    const float *gates = layer->gate_ups[expert].values;
    double *hidden = host_memory(inner * sizeof *hidden);
    for (size_t i = 0; i < inner; i++) {
        double gate = reference_dot(row, gates + i * width, width);
        double up = reference_dot(row, gates + (inner + i) * width, width);
        hidden[i] = gate / (1 + exp(-gate)) * up;
    }
    for (size_t column = 0; column < width; column++) {
        const float *down = layer->downs[expert].values + column * inner;
        double sum = 0;
        for (size_t i = 0; i < inner; i++) {
            sum += hidden[i] * down[i];
        }
        sums[column] += factor * sum;
    }
}

double *reference_experts(const struct expert_layer *layer, const float *row)
{
    const struct routing *routing = &rig.params.routing;
    double scores[MAX_EXPERTS] = {0};
    struct ranked_token chosen[MAX_EXPERTS] = {0};
    find_scores(layer, row, scores);
    if (!choose(layer->biases, scores, chosen)) {
        return NULL;
    }
    double total = 0;
    for (size_t i = 0; i < routing->chosen_count; i++) {
        total += scores[chosen[i].token];
    }
    double *sums = host_memory(rig.params.width * sizeof *sums);
    for (size_t i = 0; i < routing->chosen_count; i++) {
        double share = scores[chosen[i].token] / (routing->normalises ? total : 1);
        add_expert(layer, chosen[i].token, row, routing->scale * share, sums);
    }
    return sums;
}
