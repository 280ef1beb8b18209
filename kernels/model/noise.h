// Random numbers as functions of a seed and a place, so that every device draws the same ones.
#ifndef KVFERRY_KERNELS_MODEL_NOISE_H
#define KVFERRY_KERNELS_MODEL_NOISE_H

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define ON_EVERY_DEVICE __host__ __device__
#else
#define ON_EVERY_DEVICE
#endif

// Output number `index` of the SplitMix64 generator that starts at `seed`.
static inline ON_EVERY_DEVICE uint64_t noise_bits(uint64_t seed, uint64_t index)
{
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

// Between 0 and 1, and never either.
static inline ON_EVERY_DEVICE float noise_uniform(uint64_t seed, uint64_t index)
{
    return ((float)(uint32_t)(noise_bits(seed, index) >> 41) + 0.5F) * 0x1p-23F;
}

// The token with the largest sum of logit and this is a draw from the softmax of the logits.
static inline ON_EVERY_DEVICE float noise_gumbel(uint64_t seed, uint32_t token)
{
    return -logf(-logf(noise_uniform(seed, token)));
}

// No two values of noise_gumbel lie further apart.
#define NOISE_GUMBEL_SPAN 19.5F

#endif
