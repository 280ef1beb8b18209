// Values in memory have the device's dtype, and in registers they are floats.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_VALUES_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_VALUES_CUH

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/model/ops.h"

namespace model
{

constexpr uint32_t PACK = WIDTH_MULTIPLE; // values that a thread moves at once

template <typename Count> __host__ __device__ constexpr Count divide_up(Count count, uint32_t unit)
{
    return (count + unit - 1) / unit;
}

// Calls `use` with a value of the dtype's type.
template <typename Use> void with_type(dtype type, Use use)
{
    switch (type) {
    case DTYPE_FLOAT32:
        return use(float{});
    case DTYPE_BFLOAT16:
        return use(__nv_bfloat16{});
    case DTYPE_FLOAT16:
        return use(__half{});
    }
}

// Rounds two values into a word, the first in its low half.
template <typename T> __device__ uint32_t round_pair(float first, float second)
{
    uint32_t word;
    if constexpr (std::is_same_v<T, __half>) {
        __half2_raw pair = __floats2half2_rn(first, second);
        memcpy(&word, &pair, sizeof word);
    } else {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
        memcpy(&word, &pair, sizeof word);
    }
    return word;
}

template <typename T> __device__ float widen(uint32_t word, uint32_t half)
{
    if constexpr (std::is_same_v<T, __half>) {
        return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> 16 * half)));
    } else {
        return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
    }
}

template <uint32_t COUNT> struct Floats {
    float at[COUNT];
};

// Neighbouring values as they lie in memory, aligned for accesses of up to 16 bytes.
template <typename T, uint32_t COUNT = PACK> struct Pack {
    static constexpr uint32_t BYTES = COUNT * sizeof(T);

    alignas(BYTES < 16 ? BYTES : 16) uint32_t words[BYTES / sizeof(uint32_t)];

    __device__ static Pack of(const Floats<COUNT> &values)
    {
        Pack pack;
#pragma unroll
        for (uint32_t i = 0; i < BYTES / sizeof(uint32_t); i++) {
            if constexpr (std::is_same_v<T, float>) {
                pack.words[i] = __float_as_uint(values.at[i]);
            } else {
                pack.words[i] = round_pair<T>(values.at[2 * i], values.at[2 * i + 1]);
            }
        }
        return pack;
    }

    __device__ Floats<COUNT> floats() const
    {
        Floats<COUNT> values;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            if constexpr (std::is_same_v<T, float>) {
                values.at[i] = __uint_as_float(words[i]);
            } else {
                values.at[i] = widen<T>(words[i / 2], i % 2);
            }
        }
        return values;
    }
};

template <uint32_t COUNT = PACK, typename T> __device__ Floats<COUNT> load(const T *from)
{
    Pack<T, COUNT> pack = *reinterpret_cast<const Pack<T, COUNT> *>(from);
    return pack.floats();
}

template <uint32_t COUNT, typename T> __device__ void store(T *to, const Floats<COUNT> &values)
{
    *reinterpret_cast<Pack<T, COUNT> *>(to) = Pack<T, COUNT>::of(values);
}

template <uint32_t COUNT> __device__ float dot(const Floats<COUNT> &a, const Floats<COUNT> &b)
{
    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++) {
        sum += a.at[i] * b.at[i];
    }
    return sum;
}

template <uint32_t COUNT>
__device__ void add_scaled(Floats<COUNT> &sums, const Floats<COUNT> &values, float factor)
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++) {
        sums.at[i] += values.at[i] * factor;
    }
}

template <uint32_t COUNT> __device__ Floats<COUNT> scaled(Floats<COUNT> values, float factor)
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++) {
        values.at[i] *= factor;
    }
    return values;
}

template <uint32_t COUNT> __device__ Floats<COUNT> shifted(Floats<COUNT> values, float offset)
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++) {
        values.at[i] += offset;
    }
    return values;
}

template <uint32_t COUNT> __device__ Floats<COUNT> product(Floats<COUNT> a, const Floats<COUNT> &b)
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++) {
        a.at[i] *= b.at[i];
    }
    return a;
}

} // namespace model

#endif
