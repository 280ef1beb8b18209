// Puts together a query's results over separate runs of keys.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_MERGE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_MERGE_CUH

#include "kernels/model/cuda/attention/tile.cuh"

namespace model
{

constexpr uint32_t MERGE_VALUES = 4; // to a thread

// Some columns of a result, and log2 of its softmax's denominator: -INFINITY if it had no keys.
struct Partial {
    Floats<MERGE_VALUES> values;
    float level;
};

template <typename PartialOf> __device__ Partial merge_warps(PartialOf partial_of)
{
    Partial partials[ATTENTION_WARPS];
    float top = -INFINITY;
#pragma unroll
    for (uint32_t warp = 0; warp < ATTENTION_WARPS; warp++) {
        partials[warp] = partial_of(warp);
        top = fmaxf(top, partials[warp].level);
    }
    Floats<MERGE_VALUES> sums = {};
    float total = 0;
#pragma unroll
    for (const Partial &partial : partials) {
        float share = exp2f(partial.level - softmax_base(top));
        add_scaled(sums, partial.values, share);
        total += share;
    }
    return {scaled(sums, softmax_factor(total)), top + log2f(total)};
}

// A warp to each head of each row, for heads of up to 128. A lane weighs one split, and then sums
// some columns of all of them. An empty split has written no values.
template <typename T>
__global__ __launch_bounds__(ATTENTION_THREADS) void merge_splits(const Attention launch)
{
    constexpr uint32_t in_flight = 8;
    size_t index = blockIdx.x * ATTENTION_WARPS + warp_index();
    if (index >= launch.row_count * launch.head_count) {
        return;
    }
    size_t first = index * launch.split_count;
    uint32_t lane = lane_index();
    float level = lane < launch.split_count ? launch.partial_levels[first + lane] : -INFINITY;
    float share = exp2f(level - softmax_base(across_lanes<Largest>(level)));
    share *= softmax_factor(across_lanes<Sum>(share));

    uint32_t column = lane * MERGE_VALUES;
    const float *values = launch.partial_values + first * launch.head_dim + column;
    Floats<MERGE_VALUES> sums = {};
    for (uint32_t split = 0; split < launch.split_count; split += in_flight) {
        float shares[in_flight];
        Floats<MERGE_VALUES> loaded[in_flight] = {};
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            shares[i] = __shfl_sync(ALL_LANES, share, split + i);
            if (shares[i] != 0 && column < launch.head_dim) {
                loaded[i] = load<MERGE_VALUES>(values + (split + i) * launch.head_dim);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            add_scaled(sums, loaded[i], shares[i]);
        }
    }
    if (column < launch.head_dim) {
        index += size_t{launch.first_row} * launch.head_count;
        store(static_cast<T *>(launch.out) + index * launch.head_dim + column, sums);
    }
}

} // namespace model

#endif
