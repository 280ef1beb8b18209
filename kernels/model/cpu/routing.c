#include "kernels/model/cpu/routing.h"

#include <math.h>

#include "base/util.h"

// Of experts or of groups.
struct contest {
    float ranks[MAX_EXPERTS];
    bool is_running[MAX_EXPERTS];
    uint32_t count;
};

static void enter(struct contest *contest, float rank)
{
    contest->ranks[contest->count] = isnan(rank) ? -INFINITY : rank;
    contest->is_running[contest->count++] = true;
}

static uint32_t take_best(struct contest *contest)
{
    uint32_t best = contest->count;
    for (uint32_t i = 0; i < contest->count; i++) {
        if (contest->is_running[i] &&
            (best == contest->count || contest->ranks[i] > contest->ranks[best])) {
            best = i;
        }
    }
    ASSERT(best < contest->count);
    contest->is_running[best] = false;
    return best;
}

static void find_scores(const struct routing *routing, const float *logits, float *scores)
{
    uint32_t count = routing->expert_count;
    if (routing->has_sigmoid) {
        for (uint32_t i = 0; i < count; i++) {
            scores[i] = 1 / (1 + expf(-logits[i]));
        }
        return;
    }
    float largest = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        largest = fmaxf(largest, logits[i]);
    }
    float sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        scores[i] = expf(logits[i] - largest);
        sum += scores[i];
    }
    for (uint32_t i = 0; i < count; i++) {
        scores[i] /= sum;
    }
}

static void keep_best_groups(const struct routing *routing, struct contest *experts)
{
    uint32_t size = routing->expert_count / routing->group_count;
    struct contest groups = {0};
    for (uint32_t first = 0; first < experts->count; first += size) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (uint32_t i = first; i < first + size; i++) {
            second = MAX(second, MIN(best, experts->ranks[i]));
            best = MAX(best, experts->ranks[i]);
            experts->is_running[i] = false;
        }
        enter(&groups, routing->group_rank_count == 1 ? best : best + second);
    }
    for (uint32_t kept = 0; kept < routing->chosen_group_count; kept++) {
        uint32_t first = take_best(&groups) * size;
        for (uint32_t i = first; i < first + size; i++) {
            experts->is_running[i] = true;
        }
    }
}

void cpu_route(const struct routing *routing, const float *logits, const float *biases,
               struct expert_choice *choices)
{
    float scores[MAX_EXPERTS] = {0};
    find_scores(routing, logits, scores);
    struct contest experts = {0};
    for (uint32_t i = 0; i < routing->expert_count; i++) {
        enter(&experts, scores[i] + biases[i]);
    }
    keep_best_groups(routing, &experts);
    float sum = 0;
    for (uint32_t i = 0; i < routing->chosen_count; i++) {
        choices[i].expert = take_best(&experts);
        sum += scores[choices[i].expert];
    }
    float divisor = routing->normalises ? sum + CHOSEN_SCORES_EPSILON : 1;
    for (uint32_t i = 0; i < routing->chosen_count; i++) {
        choices[i].factor = scores[choices[i].expert] / divisor * routing->scale;
    }
}
