// Attention for sequences with one row or very few, where reading the pages is the limit.
//
// The warps share a tile's queries and divide its keys. Each streams its own through a ring in
// shared memory and waits for no other, until their results are merged at the end.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_DECODE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_DECODE_CUH

#include "kernels/model/cuda/attention/merge.cuh"
#include "kernels/model/cuda/attention/warp.cuh"

namespace model
{

constexpr uint32_t DECODE_QUERIES = MATRIX_SIDE;
constexpr uint32_t DECODE_STAGES = 2;
constexpr uint32_t DECODE_RESIDENT_BLOCKS = 3; // what Hopper's shared memory holds

template <typename T, uint32_t DIM> struct DecodeMemory {
    struct Outcome {
        float values[DECODE_QUERIES][DIM + PACK]; // padded to spread the queries over the banks
        float levels[DECODE_QUERIES];
    };

    T queries[DECODE_QUERIES][DIM];
    union {
        T ring[DECODE_STAGES][2][MATRIX_SIDE][DIM]; // keys, then values
        Outcome outcome;
    } warps[ATTENTION_WARPS];
};

// A warp's keys and values on their way. It looks each block up one turn before it is needed.
template <typename T, uint32_t DIM> class EntryRing
{
    const Tile &tile;
    Panel<DIM> ring;
    uint32_t next_key;
    uint32_t next_block;

  public:
    __device__ EntryRing(const Tile &tile, const void *memory, uint32_t first_key)
        : tile(tile), ring{shared_address(memory)}, next_key(first_key),
          next_block(tile.block_of(first_key))
    {
    }

    __device__ Panel<DIM> panel(uint32_t stage, EntryPart part) const
    {
        return ring.from_row((2 * stage + part) * MATRIX_SIDE);
    }

    // Always makes one group of copies, so that groups can be counted.
    __device__ void refill(uint32_t stage)
    {
        uint32_t block = next_block;
        next_block = tile.block_of(next_key + STEP_KEYS);
        if (next_key < tile.split_end) {
            fetch_entries<T>(tile, KEYS, block, next_key, panel(stage, KEYS));
            fetch_entries<T>(tile, VALUES, block, next_key, panel(stage, VALUES));
        }
        commit_copies();
        next_key += STEP_KEYS;
    }
};

template <typename Warp, typename Outcome> __device__ void set_down(Warp &warp, Outcome &outcome)
{
    warp.finish();
#pragma unroll
    for (uint32_t own = 0; own < Warp::LANE_QUERIES; own++) {
        uint32_t query = Warp::query_of(own);
        if (Warp::column_of(0) == 0) {
            outcome.levels[query] = warp.level(own);
        }
#pragma unroll
        for (uint32_t pair = 0; pair < Warp::LANE_PAIRS; pair++) {
            store(&outcome.values[query][Warp::column_of(pair)], warp.result(own, pair));
        }
    }
}

template <typename T, uint32_t DIM>
__device__ void merge_outcomes(const Tile &tile, const DecodeMemory<T, DIM> &memory)
{
    for (uint32_t i = threadIdx.x * MERGE_VALUES; i < tile.query_count * DIM;
         i += ATTENTION_THREADS * MERGE_VALUES) {
        uint32_t query = i / DIM;
        uint32_t column = i % DIM;
        Partial merged = merge_warps([&](uint32_t warp) {
            const auto &outcome = memory.warps[warp].outcome;
            return Partial{load<MERGE_VALUES>(&outcome.values[query][column]),
                           outcome.levels[query]};
        });
        Result<T> result(tile, query);
        result.write(column, merged.values);
        if (column == 0) {
            result.write_level(merged.level);
        }
    }
}

template <typename T, uint32_t DIM> __device__ void decode_tile(const Tile &tile)
{
    auto &memory = shared_memory<DecodeMemory<T, DIM>>();
    const Panel<DIM> queries = {shared_address(memory.queries)};
    uint32_t first_key = tile.split_begin + warp_index() * MATRIX_SIDE;
    EntryRing<T, DIM> ring(tile, memory.warps[warp_index()].ring, first_key);
    fetch_queries<T>(tile, DECODE_QUERIES, queries);
    commit_copies();
#pragma unroll
    for (uint32_t stage = 0; stage < DECODE_STAGES; stage++) {
        ring.refill(stage);
    }
    await_copies<DECODE_STAGES>();
    __syncthreads(); // the queries are here

    WarpAttention<T, DIM, DECODE_QUERIES, MATRIX_SIDE> warp;
    uint32_t stage = 0;
    for (uint32_t key = first_key; key < tile.split_end; key += STEP_KEYS) {
        await_copies<DECODE_STAGES - 1>();
        __syncwarp(); // every lane's share of this stage is here
        warp.score(queries, ring.panel(stage, KEYS));
        warp.mask(tile, 0, key);
        warp.weigh(tile.launch.scale);
        warp.accumulate(ring.panel(stage, VALUES));
        __syncwarp(); // every lane is done with it
        ring.refill(stage);
        stage = (stage + 1) % DECODE_STAGES;
    }
    set_down(warp, memory.warps[warp_index()].outcome);
    __syncthreads(); // every outcome is there
    merge_outcomes(tile, memory);
}

// The grid's y gives every sequence the same number of tiles.
template <typename T, uint32_t DIM>
__global__ __launch_bounds__(ATTENTION_THREADS,
                             DECODE_RESIDENT_BLOCKS) void attend_decode(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        uint32_t tiles = gridDim.y / launch.sequence_count;
        const batch_sequence sequence = launch.sequences[blockIdx.y / tiles];
        uint32_t first_query = blockIdx.y % tiles * DECODE_QUERIES;
        if (first_query >= sequence.row_count * launch.group) {
            return;
        }
        const Tile tile(launch, sequence, first_query, DECODE_QUERIES);
        if (!pass_if_empty<T>(tile)) {
            decode_tile<T, DIM>(tile);
        }
    }
}

} // namespace model

#endif
