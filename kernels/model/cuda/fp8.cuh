// E4M3 values and their scales, as kernels/model/attention.h defines them.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_FP8_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_FP8_CUH

#include <cuda_fp8.h>

#include "kernels/model/cuda/values.cuh"

namespace model
{

// What the RoPE part of a latent fp8 entry is kept in.
template <typename T>
using Fp8Rope = std::conditional_t<std::is_same_v<T, __half>, __half, __nv_bfloat16>;

// That part is aligned only to this many values.
constexpr uint32_t FP8_ROPE_PACK = PACK / 2;

template <uint32_t COUNT> struct alignas(COUNT) Fp8Pack {
    __nv_fp8x2_storage_t pairs[COUNT / 2];
};

template <uint32_t COUNT> __device__ float largest_size(const Floats<COUNT> &values)
{
    float largest = 0;
#pragma unroll
    for (float value : values.at) {
        largest = fmaxf(largest, fabsf(value));
    }
    return largest;
}

__device__ inline float fp8_scale(float largest_size)
{
    return fmaxf(largest_size, FP8_LEAST_SIZE) / FP8_LARGEST;
}

template <uint32_t COUNT>
__device__ void store_fp8(uint8_t *to, const Floats<COUNT> &values, float scale)
{
    Fp8Pack<COUNT> pack;
#pragma unroll
    for (uint32_t i = 0; i < COUNT / 2; i++) {
        float2 pair = {values.at[2 * i] / scale, values.at[2 * i + 1] / scale};
        pack.pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<Fp8Pack<COUNT> *>(to) = pack;
}

__device__ inline Floats<PACK> load_fp8(const uint8_t *from, float scale)
{
    Fp8Pack<PACK> pack = *reinterpret_cast<const Fp8Pack<PACK> *>(from);
    Floats<PACK> values;
#pragma unroll
    for (uint32_t i = 0; i < PACK / 2; i++) {
        float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pack.pairs[i], __NV_E4M3));
        values.at[2 * i] = pair.x * scale;
        values.at[2 * i + 1] = pair.y * scale;
    }
    return values;
}

} // namespace model

#endif
