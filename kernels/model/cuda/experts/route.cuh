// Chooses each row's experts, by the rules of kernels/model/experts.h, and lists it with them.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_ROUTE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_ROUTE_CUH

#include <cmath>

#include "kernels/model/cuda/reduce.cuh"
#include "kernels/model/experts.h"

namespace model
{

// A *choice* is numbered row * chosen_count + the expert's place in that row. Each expert has a
// list of the choices that fell on it. Its order is left to chance, and no result depends on it.
struct ChoiceLists {
    uint32_t *lengths; // [MAX_EXPERTS], and all 0 between operations
    uint32_t *choices; // [expert][capacity]
    uint32_t capacity;
};

// How many come before this one. A NaN comes before none.
__device__ inline uint32_t place_among(const float *ranks, uint32_t count, uint32_t index)
{
    float own = ranks[index];
    uint32_t place = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; i++) {
        place += (ranks[i] > own) | ((ranks[i] == own) & (i < index));
    }
    return place;
}

__device__ inline float rank_of_group(const float *ranks, uint32_t size, uint32_t rank_count)
{
    float best = -INFINITY;
    float second = -INFINITY;
    for (uint32_t i = 0; i < size; i++) {
        second = fmaxf(second, fminf(best, ranks[i]));
        best = fmaxf(best, ranks[i]);
    }
    return fmaxf(rank_count == 1 ? best : best + second, -INFINITY);
}

// The whole block calls this. It ends with a barrier, after which only the running have a rank
// other than NaN.
__device__ inline void keep_best_groups(const routing &rules, float *ranks)
{
    __shared__ float group_ranks[MAX_EXPERTS];
    uint32_t index = threadIdx.x;
    uint32_t size = rules.expert_count / rules.group_count;
    if (index < rules.group_count) {
        group_ranks[index] = rank_of_group(ranks + index * size, size, rules.group_rank_count);
    }
    __syncthreads();
    if (index < rules.expert_count &&
        place_among(group_ranks, rules.group_count, index / size) >= rules.chosen_group_count) {
        ranks[index] = NAN;
    }
    __syncthreads();
}

// A block to a row, and a thread to an expert. `factors` has an item for each choice.
static __global__ void route_rows(const routing rules, const float *logits, const float *biases,
                                  ChoiceLists lists, float *factors)
{
    __shared__ BlockReduction<float> reduction;
    __shared__ float ranks[MAX_EXPERTS];
    uint32_t expert = threadIdx.x;
    bool exists = expert < rules.expert_count;
    float logit = exists ? logits[size_t{blockIdx.x} * rules.expert_count + expert] : -INFINITY;
    float bias = biases[expert];
    float score;
    if (rules.has_sigmoid) {
        score = 1 / (1 + expf(-logit));
    } else {
        score = expf(logit - reduction.reduce(Largest(), logit, -INFINITY));
        score /= reduction.reduce(Sum(), score, 0);
    }
    ranks[expert] = exists ? fmaxf(score + bias, -INFINITY) : NAN; // fmaxf passes over a NaN
    __syncthreads();
    if (rules.chosen_group_count < rules.group_count) {
        keep_best_groups(rules, ranks);
    }
    uint32_t place = place_among(ranks, rules.expert_count, expert);
    bool is_chosen = !isnan(ranks[expert]) && place < rules.chosen_count;
    if (rules.normalises) {
        score /= reduction.reduce(Sum(), is_chosen ? score : 0, 0) + CHOSEN_SCORES_EPSILON;
    }
    if (is_chosen) {
        uint32_t choice = blockIdx.x * rules.chosen_count + place;
        factors[choice] = score * rules.scale;
        lists.choices[expert * lists.capacity + atomicAdd(lists.lengths + expert, 1)] = choice;
    }
}

} // namespace model

#endif
