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

// Several blocks share a multiprocessor, each with a ring of about 64 KiB at most.
template <uint32_t DIM, bool IS_FP8>
constexpr uint32_t DECODE_STAGES = (DIM <= 128 ? 2 : 1) + IS_FP8;
template <uint32_t DIM> constexpr uint32_t DECODE_RESIDENT_BLOCKS = DIM <= 128 ? 3 : 2;

template <typename T, uint32_t DIM, bool IS_FP8> struct DecodeMemory {
    struct Outcome {
        float values[DECODE_QUERIES][DIM + PACK]; // padded to spread the queries over the banks
        float levels[DECODE_QUERIES];
    };

    T queries[DECODE_QUERIES][DIM];
    union {
        // Keys, then values.
        uint8_t ring[DECODE_STAGES<DIM, IS_FP8>][2][MATRIX_SIDE]
                    [EntryPanel<DIM, IS_FP8>::ROW_BYTES];
        Outcome outcome;
    } warps[ATTENTION_WARPS];
    BlockReduction<float> reduction;
};

// A warp's keys and values on their way. It looks each block up one turn before it is needed.
template <uint32_t DIM, bool IS_FP8> class EntryRing
{
    const Tile &tile;
    EntryPanel<DIM, IS_FP8> ring;
    uint32_t next_key;
    uint32_t next_block;

  public:
    __device__ EntryRing(const Tile &tile, const void *memory, uint32_t first_key)
        : tile(tile), ring{shared_address(memory)}, next_key(first_key),
          next_block(tile.block_of(first_key))
    {
    }

    __device__ EntryPanel<DIM, IS_FP8> panel(uint32_t stage, EntryPart part) const
    {
        return ring.from_row((2 * stage + part) * MATRIX_SIDE);
    }

    // Always makes one group of copies, so that groups can be counted.
    __device__ void refill(uint32_t stage)
    {
        uint32_t block = next_block;
        next_block = tile.block_of(next_key + STEP_KEYS);
        if (next_key < tile.split_end) {
            fetch_entries<DIM, IS_FP8>(tile, KEYS, block, next_key, panel(stage, KEYS));
            fetch_entries<DIM, IS_FP8>(tile, VALUES, block, next_key, panel(stage, VALUES));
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
        uint32_t query = query_of(own);
        if (key_of(0) == 0) {
            outcome.levels[query] = warp.level(own);
        }
#pragma unroll
        for (uint32_t pair = 0; pair < Warp::Sums::LANE_PAIRS; pair++) {
            store(&outcome.values[query][Warp::Sums::column_of(pair)],
                  warp.sums.pair_at(own, pair));
        }
    }
}

template <typename T, uint32_t DIM, bool IS_FP8>
__device__ void merge_outcomes(const Tile &tile, const DecodeMemory<T, DIM, IS_FP8> &memory)
{
    uint32_t column = threadIdx.x * MERGE_VALUES % DIM;
    for (uint32_t first = 0; first < tile.query_count;
         first += ATTENTION_THREADS * MERGE_VALUES / DIM) {
        uint32_t wanted = first + threadIdx.x * MERGE_VALUES / DIM;
        uint32_t query = min(wanted, tile.query_count - 1);
        Partial merged = merge_warps([&](uint32_t warp) {
            const auto &outcome = memory.warps[warp].outcome;
            return Partial{load<MERGE_VALUES>(&outcome.values[query][column]),
                           outcome.levels[query]};
        });
        const auto result = Result<T>::of(tile, query, merged.level);
        if (tile.launch.carry) {
            __syncthreads(); // every thread has read the carried level
        }
        if (query == wanted) {
            result.write(column, merged.values);
            if (column == 0) {
                result.write_level();
            }
        }
    }
}

template <typename T, uint32_t DIM, bool IS_FP8> __device__ void decode_tile(const Tile &tile)
{
    constexpr uint32_t stages = DECODE_STAGES<DIM, IS_FP8>;
    auto &memory = shared_memory<DecodeMemory<T, DIM, IS_FP8>>();
    const Panel<DIM> queries = {shared_address(memory.queries)};
    uint32_t first_key = tile.split_begin + warp_index() * MATRIX_SIDE;
    EntryRing<DIM, IS_FP8> ring(tile, memory.warps[warp_index()].ring, first_key);
    fetch_queries<T>(tile, DECODE_QUERIES, queries);
    commit_copies();
#pragma unroll
    for (uint32_t stage = 0; stage < stages; stage++) {
        ring.refill(stage);
    }
    await_copies<stages>();
    __syncthreads(); // the queries are here
    float scale = tile.launch.scale;
    if constexpr (IS_FP8) {
        scale *= recast_queries<T, DECODE_QUERIES>(queries, memory.reduction);
    }

    WarpAttention<T, DIM, IS_FP8, DECODE_QUERIES, MATRIX_SIDE> warp;
    uint32_t stage = 0;
    for (uint32_t key = first_key; key < tile.split_end; key += STEP_KEYS) {
        await_copies<stages - 1>();
        __syncwarp(); // every lane's share of this stage is here
        warp.score(queries, ring.panel(stage, KEYS));
        warp.mask(tile, 0, key);
        warp.weigh(scale);
        warp.accumulate(ring.panel(stage, VALUES));
        __syncwarp(); // every lane is done with it
        ring.refill(stage);
        stage = (stage + 1) % stages;
    }
    set_down(warp, memory.warps[warp_index()].outcome);
    __syncthreads(); // every outcome is there
    merge_outcomes(tile, memory);
}

// In its grid x is the KV head and y the tile.
template <typename T, uint32_t DIM, bool IS_FP8>
__global__ __launch_bounds__(ATTENTION_THREADS,
                             DECODE_RESIDENT_BLOCKS<DIM>) void attend_decode(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        with_tile<DECODE_QUERIES>(launch, blockIdx.x, blockIdx.y,
                                  [](const Tile &tile) { decode_tile<T, DIM, IS_FP8>(tile); });
    }
}

} // namespace model

#endif
