// Attention for sequences with many rows, where arithmetic is the limit.
//
// The warps divide a tile's queries and share its keys. Values arrive while keys are scored, and
// the next keys while values are summed. With 32 queries to a warp, each read of shared memory
// feeds enough matrix instructions, and two blocks just fit a multiprocessor's registers.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PREFILL_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PREFILL_CUH

#include "kernels/model/cuda/attention/warp.cuh"

namespace model
{

constexpr uint32_t PREFILL_WARP_QUERIES = 2 * MATRIX_SIDE;
constexpr uint32_t PREFILL_QUERIES = ATTENTION_WARPS * PREFILL_WARP_QUERIES;
constexpr uint32_t PREFILL_RESIDENT_BLOCKS = 2;
static_assert(PREFILL_QUERIES <= ATTENTION_THREADS, "pass_if_empty has a thread for each query");

template <typename T, uint32_t DIM> struct PrefillMemory {
    T queries[PREFILL_QUERIES][DIM];
    T keys[STEP_KEYS][DIM];
    T values[STEP_KEYS][DIM];
};

// Numbers the tiles of a launch without a table, at the price of one idle number a sequence at
// most.
__host__ __device__ inline uint32_t tiles_before(const Attention &launch, uint32_t sequence,
                                                 uint32_t its_first_row)
{
    return (its_first_row - launch.first_row) * launch.group / PREFILL_QUERIES + sequence;
}

template <typename T, typename Warp>
__device__ void write_results(const Tile &tile, uint32_t first_query, Warp &warp)
{
    warp.finish();
#pragma unroll
    for (uint32_t own = 0; own < Warp::LANE_QUERIES; own++) {
        uint32_t query = first_query + Warp::query_of(own);
        if (query < tile.query_count) {
            Result<T> result(tile, query);
            if (Warp::column_of(0) == 0) {
                result.write_level(warp.level(own));
            }
#pragma unroll
            for (uint32_t pair = 0; pair < Warp::LANE_PAIRS; pair++) {
                result.write(Warp::column_of(pair), warp.result(own, pair));
            }
        }
    }
}

template <typename T, uint32_t DIM> __device__ void prefill_tile(const Tile &tile)
{
    auto &memory = shared_memory<PrefillMemory<T, DIM>>();
    const Panel<DIM> queries = {shared_address(memory.queries)};
    const Panel<DIM> keys = {shared_address(memory.keys)};
    const Panel<DIM> values = {shared_address(memory.values)};
    uint32_t own_query = warp_index() * PREFILL_WARP_QUERIES;
    uint32_t own_key = warp_index() * MATRIX_SIDE; // of those that this warp fetches in a step

    uint32_t block = tile.block_of(tile.split_begin + own_key);
    uint32_t next_block = tile.block_of(tile.split_begin + STEP_KEYS + own_key);
    fetch_queries<T>(tile, PREFILL_QUERIES, queries);
    fetch_entries<T>(tile, KEYS, block, tile.split_begin + own_key, keys.from_row(own_key));
    commit_copies();

    WarpAttention<T, DIM, PREFILL_WARP_QUERIES, STEP_KEYS> warp;
    for (uint32_t key = tile.split_begin; key < tile.split_end; key += STEP_KEYS) {
        uint32_t next_key = key + STEP_KEYS;
        await_copies<0>();
        __syncthreads(); // the keys are here, and every warp is done with the last values
        fetch_entries<T>(tile, VALUES, block, key + own_key, values.from_row(own_key));
        commit_copies();
        warp.score(queries.from_row(own_query), keys);

        await_copies<0>();
        __syncthreads(); // the values are here, and every warp is done with the keys
        if (next_key < tile.split_end) {
            fetch_entries<T>(tile, KEYS, next_block, next_key + own_key, keys.from_row(own_key));
            commit_copies();
        }
        warp.mask(tile, own_query, key);
        warp.weigh(tile.launch.scale);
        warp.accumulate(values);
        block = next_block;
        next_block = tile.block_of(next_key + STEP_KEYS + own_key); // it arrives during `score`
    }
    await_copies<0>(); // padding has skipped the loop
    write_results<T>(tile, own_query, warp);
}

// Later tiles see more keys, so they start first.
template <typename T, uint32_t DIM>
__global__ __launch_bounds__(ATTENTION_THREADS,
                             PREFILL_RESIDENT_BLOCKS) void attend_prefill(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        auto first_tile_of = [&](uint32_t index) {
            return tiles_before(launch, index, launch.sequences[index].first_row);
        };
        uint32_t number = gridDim.y - 1 - blockIdx.y;
        uint32_t index = launch.find_sequence(number, first_tile_of);
        const batch_sequence sequence = launch.sequences[index];
        uint32_t first_query = (number - first_tile_of(index)) * PREFILL_QUERIES;
        if (first_query >= sequence.row_count * launch.group) {
            return;
        }
        const Tile tile(launch, sequence, first_query, PREFILL_QUERIES);
        if (!pass_if_empty<T>(tile)) {
            prefill_tile<T, DIM>(tile);
        }
    }
}

} // namespace model

#endif
