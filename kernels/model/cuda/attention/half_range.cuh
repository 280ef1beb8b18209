// Fp8 entries are multiplied in float16 whatever the dtype, since Hopper widens them to that in one
// instruction. Queries and weights are scaled by powers of 2 to the top of float16's narrow range,
// where they keep their precision down to 2^-27 of the largest.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_HALF_RANGE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_HALF_RANGE_CUH

#include "kernels/model/cuda/attention/panel.cuh"
#include "kernels/model/cuda/fp8.cuh"

namespace model
{

constexpr float HALF_TOP = 0x1p14F;

// A power of 2 that takes `size` to between HALF_TOP / 2 and HALF_TOP.
__device__ inline float factor_to_half_top(float size)
{
    constexpr uint32_t exponent_bits = 0x7f800000;
    float bounded = fminf(fmaxf(size, 0x1p-40F), 0x1p127F);
    return HALF_TOP / 2 / __uint_as_float(__float_as_uint(bounded) & exponent_bits);
}

template <typename T> __device__ float largest_in_pair(uint32_t word)
{
    return fmaxf(fabsf(widen<T>(word, 0)), fabsf(widen<T>(word, 1)));
}

template <typename T> __device__ float query_factor(float largest)
{
    return std::is_same_v<T, __half> ? 1 : factor_to_half_top(largest);
}

template <typename T> __device__ uint32_t recast_pair(uint32_t word, float factor)
{
    if constexpr (std::is_same_v<T, __half>) {
        return word;
    } else {
        return round_pair<__half>(widen<T>(word, 0) * factor, widen<T>(word, 1) * factor);
    }
}

// The whole block calls this, and gets what the scores must then be multiplied by. Of each two
// pieces the even words go to the first and the odd ones to the second: see key_operand.
template <typename T, uint32_t ROWS, uint32_t DIM>
__device__ float recast_queries(Panel<DIM> panel, BlockReduction<float> &reduction)
{
    constexpr uint32_t row_threads = DIM / MATRIX_SIDE;
    constexpr uint32_t rows_at_once = ATTENTION_THREADS / row_threads;
    using Piece = Pack<T>;
    auto piece_at = [&](uint32_t row, uint32_t which) -> Piece & {
        return shared_at<Piece>(panel.at(row, threadIdx.x % row_threads * 2, 0, which));
    };
    float factor = 1;
    if constexpr (!std::is_same_v<T, __half>) {
        float largest = 0;
#pragma unroll 1
        for (uint32_t row = threadIdx.x / row_threads; row < ROWS; row += rows_at_once) {
            Piece pieces[] = {piece_at(row, 0), piece_at(row, 1)};
            largest = fmaxf(largest, largest_size(pieces[0].floats()));
            largest = fmaxf(largest, largest_size(pieces[1].floats()));
        }
        factor = query_factor<T>(reduction.reduce(Largest(), largest, 0));
    }
#pragma unroll 1
    for (uint32_t row = threadIdx.x / row_threads; row < ROWS; row += rows_at_once) {
        Piece pieces[] = {piece_at(row, 0), piece_at(row, 1)};
        Piece recast[2];
#pragma unroll
        for (uint32_t i = 0; i < PACK; i++) {
            recast[i % 2].words[i / 2] = recast_pair<T>(pieces[i / 4].words[i % 4], factor);
        }
        piece_at(row, 0) = recast[0];
        piece_at(row, 1) = recast[1];
    }
    __syncthreads(); // they are all recast
    return FP8_SHRINK / factor;
}

// What a warp counts the scales of values in. It only grows.
struct ValueUnit {
    float inverse = 0x1p50F;

    // The whole warp calls this, and gets what its sums so far shrink by. It leaves room to spare,
    // so that this is nearly always 1.
    __device__ float make_room(float largest_scale)
    {
        if (!__any_sync(ALL_LANES, largest_scale * inverse > 2 * HALF_TOP)) {
            return 1;
        }
        float before = inverse;
        inverse = factor_to_half_top(across_lanes<Largest>(largest_scale));
        return inverse / before;
    }

    __device__ float size() const
    {
        return FP8_SHRINK / inverse;
    }
};

} // namespace model

#endif
