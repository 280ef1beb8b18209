// Tokens and their scores as integers, so that a maximum finds the winner and breaks ties.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_RANKS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_RANKS_CUH

#include "kernels/model/cuda/reduce.cuh"
#include "kernels/model/noise.h"
#include "kernels/model/ops.h"

namespace model
{

// Larger for a larger score, and among equals for a lower id.
using Rank = uint64_t;
constexpr Rank NO_RANK = 0; // below that of any token

constexpr uint32_t FLOAT_SIGN = 0x80000000U;

// NaN becomes -INFINITY, and -0 becomes 0.
__device__ inline float tidy(float logit)
{
    return fmaxf(logit, -INFINITY) + 0.0F;
}

// In the same order as tidy scores are.
__device__ inline uint32_t ordered_bits(float score)
{
    uint32_t bits = __float_as_uint(score);
    return bits & FLOAT_SIGN ? ~bits : bits | FLOAT_SIGN;
}

__device__ inline float from_ordered_bits(uint32_t bits)
{
    return __uint_as_float(bits & FLOAT_SIGN ? bits ^ FLOAT_SIGN : ~bits);
}

__device__ inline Rank rank_of(float score, uint32_t token)
{
    return Rank{ordered_bits(score)} << 32 | ~token;
}

__device__ inline Rank noisy_rank_of(float score, uint32_t token, uint64_t seed)
{
    return rank_of(score + noise_gumbel(seed, token), token);
}

__device__ inline uint32_t token_of(Rank rank)
{
    return ~static_cast<uint32_t>(rank);
}

__device__ inline float score_of(Rank rank)
{
    return rank == NO_RANK ? -INFINITY : from_ordered_bits(static_cast<uint32_t>(rank >> 32));
}

// Infinite scores tie with each other too.
__device__ inline float below_top(float score, float top)
{
    return score == top ? 0 : score - top;
}

// Lives in shared memory. The whole block calls its functions.
struct Tally {
    BlockReduction<Rank> ranks;
    BlockReduction<float> masses;

    __device__ Rank best(Rank rank)
    {
        return ranks.reduce(Largest(), rank, NO_RANK);
    }

    __device__ float sum(float mass)
    {
        return masses.reduce(Sum(), mass, 0);
    }
};

// The block's threads divide the tokens. Each issues several reads before it uses the first.
template <typename Visit>
__device__ void for_each_token(const float *scores, uint32_t begin, uint32_t end, Visit visit)
{
    constexpr uint32_t in_flight = 8;
    for (uint32_t first = begin + threadIdx.x; first < end; first += in_flight * blockDim.x) {
        float loaded[in_flight];
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            loaded[i] = scores[min(first + i * blockDim.x, end - 1)];
        }
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            if (uint32_t token = first + i * blockDim.x; token < end) {
                visit(loaded[i], token);
            }
        }
    }
}

} // namespace model

#endif
