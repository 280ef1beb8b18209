// A warp's two products on the tensor cores: queries with keys, and weights with values.
//
// A *band* is 16 queries. A *quad* of four lanes shares a query, and each lane holds two keys in
// every eight. Keys and values are loaded by the *span*: two pieces of each of 16 rows. Those in
// fp8 are widened to float16 in registers, without their scales, and so without rounding.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_OPERANDS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_OPERANDS_CUH

#include "kernels/model/cuda/attention/panel.cuh"
#include "kernels/model/cuda/attention/result.cuh"

namespace model
{

constexpr uint32_t QUAD = 4;
constexpr uint32_t HALF_SIDE = MATRIX_SIDE / 2;

// How many times a span has MATRIX_SIDE columns.
template <bool IS_FP8> constexpr uint32_t SPAN_STEPS = IS_FP8 ? 2 : 1;

template <typename T, bool IS_FP8> using OperandType = std::conditional_t<IS_FP8, __half, T>;

// Which of the warp's queries is this lane's number `own`.
__device__ inline uint32_t query_of(uint32_t own)
{
    return own * HALF_SIDE + lane_index() / QUAD;
}

// Likewise for keys.
__device__ inline uint32_t key_of(uint32_t own)
{
    return own / 2 * HALF_SIDE + lane_index() % QUAD * 2 + own % 2;
}

// Whose address this lane gives for a span of keys.
__device__ inline uint32_t key_row()
{
    return lane_index() % HALF_SIDE + lane_index() / MATRIX_SIDE * HALF_SIDE;
}

__device__ inline uint32_t key_piece()
{
    return lane_index() / HALF_SIDE % 2;
}

// For 8 keys and 16 columns. In fp8 a lane has four neighbouring columns where the instruction
// expects two and two. That does no harm if the queries have theirs in the same order.
template <bool IS_FP8>
__device__ uint2 key_operand(const uint32_t (&span)[4], uint32_t half, uint32_t step)
{
    if constexpr (IS_FP8) {
        uint32_t word = span[2 * half + step];
        return {widen_fp8<0, 1>(word), widen_fp8<2, 3>(word)};
    } else {
        return {span[2 * half], span[2 * half + 1]};
    }
}

// For 16 keys and 8 columns. In fp8 those are a piece's even columns, or its odd ones.
template <bool IS_FP8> __device__ uint2 value_operand(const uint32_t (&span)[4], uint32_t index)
{
    if constexpr (IS_FP8) {
        uint32_t low = span[index / 2 * 2];
        uint32_t high = span[index / 2 * 2 + 1];
        return index % 2 == 0 ? uint2{widen_fp8<0, 2>(low), widen_fp8<0, 2>(high)}
                              : uint2{widen_fp8<1, 3>(low), widen_fp8<1, 3>(high)};
    } else {
        return {span[2 * index], span[2 * index + 1]};
    }
}

// Adds to the scores of 16 keys. `queries` has an operand for each of the span's steps.
template <typename T, bool IS_FP8, uint32_t BANDS>
__device__ void score_span(float (&scores)[BANDS][2][4], const uint32_t (*queries)[BANDS][4],
                           uint32_t address)
{
    uint32_t span[4];
    load_matrices(span, address);
#pragma unroll
    for (uint32_t step = 0; step < SPAN_STEPS<IS_FP8>; step++) {
        uint2 low = key_operand<IS_FP8>(span, 0, step);
        uint2 high = key_operand<IS_FP8>(span, 1, step);
#pragma unroll
        for (uint32_t band = 0; band < BANDS; band++) {
            multiply_add<OperandType<T, IS_FP8>>(scores[band][0], queries[step][band], low.x,
                                                 low.y);
            multiply_add<OperandType<T, IS_FP8>>(scores[band][1], queries[step][band], high.x,
                                                 high.y);
        }
    }
}

// Weighted sums of DIM columns of values. A lane has them in pairs of neighbouring columns.
template <typename T, uint32_t DIM, bool IS_FP8, uint32_t BANDS> struct WarpSums {
    static constexpr uint32_t LANE_PAIRS = DIM / HALF_SIDE;

    float sums[BANDS][LANE_PAIRS][4] = {};

    // The 16 rows from `key` on.
    template <typename Values>
    __device__ void add(const uint32_t (&weights)[BANDS][4], Values values, uint32_t key)
    {
        constexpr uint32_t operands = 2 * SPAN_STEPS<IS_FP8>;
        uint32_t lane = lane_index();
#pragma unroll
        for (uint32_t first = 0; first < LANE_PAIRS; first += operands) {
            uint32_t span[4];
            load_matrices_transposed(
                span, values.at(lane % MATRIX_SIDE, lane / MATRIX_SIDE, key, first / operands * 2));
#pragma unroll
            for (uint32_t i = 0; i < operands * BANDS; i++) {
                uint2 b = value_operand<IS_FP8>(span, i % operands);
                multiply_add<OperandType<T, IS_FP8>>(sums[i / operands][first + i % operands],
                                                     weights[i / operands], b.x, b.y);
            }
        }
    }

    __device__ void scale(uint32_t own, float factor)
    {
#pragma unroll
        for (uint32_t pair = 0; pair < LANE_PAIRS; pair++) {
            sums[own / 2][pair][own % 2 * 2] *= factor;
            sums[own / 2][pair][own % 2 * 2 + 1] *= factor;
        }
    }

    __device__ static uint32_t column_of(uint32_t pair)
    {
        return IS_FP8 ? pair / 2 * MATRIX_SIDE + lane_index() % QUAD * 4 + pair % 2 * 2
                      : pair * HALF_SIDE + lane_index() % QUAD * 2;
    }

    __device__ Floats<2> pair_at(uint32_t own, uint32_t pair) const
    {
        const auto &band = sums[own / 2];
        uint32_t first = own % 2 * 2;
        if constexpr (IS_FP8) {
            return {band[pair / 2 * 2][first + pair % 2], band[pair / 2 * 2 + 1][first + pair % 2]};
        } else {
            return {band[pair][first], band[pair][first + 1]};
        }
    }

    __device__ void write(uint32_t own, const Result<T> &result, uint32_t first_column) const
    {
        Floats<2> pairs[LANE_PAIRS];
#pragma unroll
        for (uint32_t pair = 0; pair < LANE_PAIRS; pair++) {
            pairs[pair] = pair_at(own, pair);
        }
        result.write_runs(pairs,
                          [=](uint32_t pair) { return size_t{first_column} + column_of(pair); });
    }
};

} // namespace model

#endif
