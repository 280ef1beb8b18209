// Attention for sequences with many rows, where arithmetic is the limit.
//
// The warps divide a tile's queries and share its keys. Values arrive while keys are scored, and
// the next keys while values are summed. With 32 queries to a warp, each read of shared memory
// feeds enough matrix instructions, and two blocks just fit a multiprocessor's registers. The
// sums of the widest heads leave room for only 16.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PREFILL_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PREFILL_CUH

#include "kernels/model/cuda/attention/warp.cuh"

namespace model
{

template <uint32_t DIM>
constexpr uint32_t PREFILL_WARP_QUERIES = DIM <= 128 ? 2 * MATRIX_SIDE : MATRIX_SIDE;
template <uint32_t DIM>
constexpr uint32_t PREFILL_QUERIES = PREFILL_WARP_QUERIES<DIM> *ATTENTION_WARPS;
constexpr uint32_t PREFILL_RESIDENT_BLOCKS = 2;

template <typename T, uint32_t DIM, bool IS_FP8> struct PrefillMemory {
    T queries[PREFILL_QUERIES<DIM>][DIM];
    uint8_t keys[STEP_KEYS][EntryPanel<DIM, IS_FP8>::ROW_BYTES];
    uint8_t values[STEP_KEYS][EntryPanel<DIM, IS_FP8>::ROW_BYTES];
    BlockReduction<float> reduction;
};

template <typename T, typename Warp>
__device__ void write_results(const Tile &tile, uint32_t first_query, Warp &warp)
{
    warp.finish();
#pragma unroll
    for (uint32_t own = 0; own < Warp::LANE_QUERIES; own++) {
        uint32_t query = first_query + query_of(own);
        const auto result = Result<T>::of(tile, min(query, tile.query_count - 1), warp.level(own));
        __syncwarp(); // the whole quad has read the carried level
        if (query < tile.query_count) {
            warp.sums.write(own, result, 0);
            if (key_of(0) == 0) {
                result.write_level();
            }
        }
    }
}

template <typename T, uint32_t DIM, bool IS_FP8> __device__ void prefill_tile(const Tile &tile)
{
    auto &memory = shared_memory<PrefillMemory<T, DIM, IS_FP8>>();
    const Panel<DIM> queries = {shared_address(memory.queries)};
    const EntryPanel<DIM, IS_FP8> keys = {shared_address(memory.keys)};
    const EntryPanel<DIM, IS_FP8> values = {shared_address(memory.values)};
    uint32_t own_query = warp_index() * PREFILL_WARP_QUERIES<DIM>;
    uint32_t own_key = warp_index() * MATRIX_SIDE; // of those that this warp fetches in a step

    uint32_t block = tile.block_of(tile.split_begin + own_key);
    uint32_t next_block = tile.block_of(tile.split_begin + STEP_KEYS + own_key);
    fetch_queries<T>(tile, PREFILL_QUERIES<DIM>, queries);
    fetch_entries<DIM, IS_FP8>(tile, KEYS, block, tile.split_begin + own_key,
                               keys.from_row(own_key));
    commit_copies();
    float scale = tile.launch.scale;
    if constexpr (IS_FP8) {
        await_copies<0>();
        __syncthreads(); // the queries are here
        scale *= recast_queries<T, PREFILL_QUERIES<DIM>>(queries, memory.reduction);
    }

    WarpAttention<T, DIM, IS_FP8, PREFILL_WARP_QUERIES<DIM>, STEP_KEYS> warp;
    for (uint32_t key = tile.split_begin; key < tile.split_end; key += STEP_KEYS) {
        uint32_t next_key = key + STEP_KEYS;
        await_copies<0>();
        __syncthreads(); // the keys are here, and every warp is done with the last values
        fetch_entries<DIM, IS_FP8>(tile, VALUES, block, key + own_key, values.from_row(own_key));
        commit_copies();
        warp.score(queries.from_row(own_query), keys);

        await_copies<0>();
        __syncthreads(); // the values are here, and every warp is done with the keys
        if (next_key < tile.split_end) {
            fetch_entries<DIM, IS_FP8>(tile, KEYS, next_block, next_key + own_key,
                                       keys.from_row(own_key));
            commit_copies();
        }
        warp.mask(tile, own_query, key);
        warp.weigh(scale);
        warp.accumulate(values);
        block = next_block;
        next_block = tile.block_of(next_key + STEP_KEYS + own_key); // it arrives during `score`
    }
    await_copies<0>(); // padding has skipped the loop
    write_results<T>(tile, own_query, warp);
}

// In its grid x is the KV head and y the tile. Later tiles see more keys, so they start first.
template <typename T, uint32_t DIM, bool IS_FP8>
__global__ __launch_bounds__(ATTENTION_THREADS,
                             PREFILL_RESIDENT_BLOCKS) void attend_prefill(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        with_tile<PREFILL_QUERIES<DIM>>(
            launch, blockIdx.x, gridDim.y - 1 - blockIdx.y,
            [](const Tile &tile) { prefill_tile<T, DIM, IS_FP8>(tile); });
    }
}

} // namespace model

#endif
