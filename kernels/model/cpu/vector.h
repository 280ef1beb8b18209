// Vectors of floats, as wide as the instruction set that is being compiled for.
#ifndef KVFERRY_KERNELS_MODEL_CPU_VECTOR_H
#define KVFERRY_KERNELS_MODEL_CPU_VECTOR_H

#include <stdint.h>
#include <string.h>

#include "kernels/model/cpu/loops.h"

// TILE_ROWS by TILE_COLUMNS sums, and their operands, fill the registers.
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE_ROWS 6
#define NATIVE(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define TILE_ROWS 3
#define NATIVE(name) _mm256_##name
#else
#define LANES 4
#define TILE_ROWS 3
#endif

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));
typedef uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
typedef long long packed_halves __attribute__((vector_size(sizeof(halves)))); // for intrinsics
typedef float quad __attribute__((vector_size(4 * sizeof(float))));

enum {
    FRACTION_BITS = 23,
    EXPONENT_BIAS = 127,
};

INLINE vector splat(float value)
{
    return value - (vector){0};
}

// A mask is all ones or all zeros in each lane, as comparisons give it.
INLINE vector choose(words mask, vector if_set, vector if_clear)
{
    return (vector)((mask & (words)if_set) | (~mask & (words)if_clear));
}

// The build forbids the compiler to fuse any others, so rounding never depends on inlining.
INLINE vector multiply_add(vector left, vector right, vector addend)
{
#if defined(NATIVE)
    return NATIVE(fmadd_ps)(left, right, addend);
#elif defined(__FP_FAST_FMAF)
    for (int lane = 0; lane < LANES; lane++) {
        addend[lane] = __builtin_fmaf(left[lane], right[lane], addend[lane]);
    }
    return addend;
#else
    return left * right + addend;
#endif
}

// Where either is NaN, these give `right`.
INLINE vector larger(vector left, vector right)
{
#ifdef NATIVE
    return NATIVE(max_ps)(left, right);
#else
    return choose((words)(left > right), left, right);
#endif
}

INLINE vector smaller(vector left, vector right)
{
#ifdef NATIVE
    return NATIVE(min_ps)(left, right);
#else
    return choose((words)(left < right), left, right);
#endif
}

INLINE vector from_bfloat16(halves values)
{
#ifdef NATIVE
    return (vector)((words)NATIVE(cvtepu16_epi32)((packed_halves)values) << 16);
#else
    return (vector)(__builtin_convertvector(values, words) << 16);
#endif
}

INLINE vector from_float16(halves values)
{
#ifdef NATIVE
    return NATIVE(cvtph_ps)((packed_halves)values);
#else
    const uint32_t bias_gap = (EXPONENT_BIAS - 15) << FRACTION_BITS;
    words bits = __builtin_convertvector(values, words);
    words exponent = bits & 0x7c00;
    words size = ((bits & 0x7fff) << (FRACTION_BITS - 10)) + bias_gap;
    size += (words)(exponent == 0x7c00) & bias_gap; // infinities and NaN
    vector subnormal = (vector)(size + (1 << FRACTION_BITS)) - 0x1p-14F;
    size = (words)choose((words)(exponent == 0), subnormal, (vector)size);
    return (vector)(size | (bits & 0x8000) << 16);
#endif
}

// The first `count` lanes come from `values` at `index`, and the rest are 0. Nothing is aligned.
INLINE vector load_as(enum dtype dtype, const void *values, size_t index, size_t count)
{
    const char *place = (const char *)values + index * dtype_bytes(dtype);
    if (dtype == DTYPE_FLOAT32) {
        vector wide = {0};
        memcpy(&wide, place, count * sizeof(float));
        return wide;
    }
    halves narrow = {0};
    memcpy(&narrow, place, count * sizeof(uint16_t));
    return dtype == DTYPE_BFLOAT16 ? from_bfloat16(narrow) : from_float16(narrow);
}

INLINE vector load(const float *values, size_t count)
{
    return load_as(DTYPE_FLOAT32, values, 0, count);
}

INLINE void store(float *values, vector stored, size_t count)
{
    memcpy(values, &stored, count * sizeof(float));
}

INLINE quad quad_at(vector values, int lane)
{
    return (quad){values[lane], values[lane + 1], values[lane + 2], values[lane + 3]};
}

INLINE quad fold(vector values)
{
    quad sums = quad_at(values, 0);
    for (int lane = 4; lane < LANES; lane += 4) {
        sums += quad_at(values, lane);
    }
    return sums;
}

INLINE float sum_lanes(vector values)
{
    quad sums = fold(values);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE quad zip_low(quad left, quad right)
{
    return (quad){left[0], right[0], left[1], right[1]};
}

INLINE quad zip_high(quad left, quad right)
{
    return (quad){left[2], right[2], left[3], right[3]};
}

// As zip_low and zip_high, on each quad.
INLINE void zip_quads(vector left, vector right, vector *low, vector *high)
{
#ifdef NATIVE
    *low = NATIVE(unpacklo_ps)(left, right);
    *high = NATIVE(unpackhi_ps)(left, right);
#else
    *low = zip_low(left, right);
    *high = zip_high(left, right);
#endif
}

// Lane i is the sum of the lanes of values[i].
INLINE quad sum_lanes_of_four(const vector values[4])
{
    quad sums[4] = {fold(values[0]), fold(values[1]), fold(values[2]), fold(values[3])};
    quad even = zip_low(sums[0], sums[2]) + zip_high(sums[0], sums[2]);
    quad odd = zip_low(sums[1], sums[3]) + zip_high(sums[1], sums[3]);
    return zip_low(even, odd) + zip_high(even, odd);
}

// 2 to the power of values up to 127. Exactly 0 from -127 down, and NaN stays NaN.
INLINE vector power_of_two(vector exponents)
{
    // Adding this rounds to a whole number, and leaves it, biased, in the lowest bits.
    const float rounder = 0x1.8p23F + EXPONENT_BIAS;
    exponents = larger(splat(-EXPONENT_BIAS), exponents);
    vector rounded = exponents + rounder;
    vector rest = exponents - (rounded - rounder);

    // The Taylor series, whose terms are (ln 2)^n / n!, is within 2e-7 for a rest within 1/2.
    vector series = multiply_add(splat(1.5403530e-4F), rest, splat(1.3333558e-3F));
    series = multiply_add(series, rest, splat(9.6181291e-3F));
    series = multiply_add(series, rest, splat(5.5504109e-2F));
    series = multiply_add(series, rest, splat(2.4022651e-1F));
    series = multiply_add(series, rest, splat(6.9314718e-1F));
    series = multiply_add(series, rest, splat(1));
    return series * (vector)((words)rounded << FRACTION_BITS);
}

#endif
