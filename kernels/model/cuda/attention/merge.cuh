// Puts together a query's results over separate runs of keys.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_MERGE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_MERGE_CUH

#include "kernels/model/cuda/attention/result.cuh"

namespace model
{

constexpr uint32_t MERGE_VALUES = 4; // to a thread
constexpr uint32_t MERGE_COLUMNS = WARP_THREADS * MERGE_VALUES;

// Some columns of a result, and its level.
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

// For the sizes that are split, the warps of a result lie in one block.
__host__ __device__ inline uint32_t warps_to_merge(const Attention &launch)
{
    return divide_up(launch.value_dim, MERGE_COLUMNS);
}

// A warp to MERGE_COLUMNS of each head of each row. A lane weighs one split, and then sums some
// columns of all of them. An empty split has written no values.
template <typename T>
__global__ __launch_bounds__(ATTENTION_THREADS) void merge_splits(const Attention launch)
{
    constexpr uint32_t in_flight = 8;
    uint32_t warp = blockIdx.x * ATTENTION_WARPS + warp_index();
    uint32_t lane = lane_index();
    uint32_t wanted = warp / warps_to_merge(launch);
    uint32_t index = min(wanted, launch.row_count * launch.head_count - 1);
    uint32_t column = warp % warps_to_merge(launch) * MERGE_COLUMNS + lane * MERGE_VALUES;
    bool has_work = index == wanted && column < launch.value_dim;

    size_t first = size_t{index} * launch.split_count;
    float level = lane < launch.split_count ? launch.partial_levels[first + lane] : -INFINITY;
    float top = across_lanes<Largest>(level);
    float share = exp2f(level - softmax_base(top));
    float total = across_lanes<Sum>(share);
    share *= softmax_factor(total);

    const float *values = launch.partial_values + first * launch.value_dim + column;
    Floats<MERGE_VALUES> sums = {};
    for (uint32_t split = 0; split < launch.split_count; split += in_flight) {
        float shares[in_flight];
        Floats<MERGE_VALUES> loaded[in_flight] = {};
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            shares[i] = __shfl_sync(ALL_LANES, share, split + i);
            if (shares[i] != 0 && has_work) {
                loaded[i] = load<MERGE_VALUES>(values + (split + i) * launch.value_dim);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            add_scaled(sums, loaded[i], shares[i]);
        }
    }
    const auto result = Result<T>::whole(launch, index, top + log2f(total));
    if (launch.carry) {
        __syncthreads(); // every thread has read the carried level
    }
    if (has_work) {
        result.write(column, sums);
        if (column == 0) {
            result.write_level();
        }
    }
}

} // namespace model

#endif
