// What one thread block of attention works on.
//
// The query heads that share a KV head are computed together, so that its keys and values are read
// once for all of them. A sequence's *queries* for a KV head are numbered row * group + head in the
// group, and a *tile* is a run of them. With too few tiles to fill the device, each tile's keys are
// *split* among several blocks, whose partial results are merged afterwards.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_TILE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_TILE_CUH

#include "kernels/model/cuda/pages.cuh"
#include "kernels/model/cuda/reduce.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

constexpr uint32_t ATTENTION_WARPS = 4;
constexpr uint32_t ATTENTION_THREADS = ATTENTION_WARPS * WARP_THREADS;
constexpr uint32_t MATRIX_SIDE = 16; // queries, keys or columns in one matrix instruction
constexpr uint32_t STEP_KEYS = ATTENTION_WARPS * MATRIX_SIDE;
constexpr uint32_t LEAST_SPLIT_STEPS = 2;
constexpr uint32_t MAX_SPLITS = WARP_THREADS;

// A softmax's scores are taken relative to a *top*. When a score passes it, it is set this far
// above that one, in powers of 2, so that few steps have to shrink the sums.
constexpr float TOP_HEADROOM = 2;

// One launch, for a run of the batch's sequences or for a turn. In its grid z is the split.
struct Attention {
    const batch_sequence *sequences; // NULL in a turn
    batch_sequence of_turn;
    const int32_t *blocks;
    const void *qkv;
    const uint8_t *pages;
    void *out;             // NULL if there are turns to come
    float *carry;          // [row - first_row][head]: the values, then their level
    float *partial_values; // [row - first_row][head][split][value_dim]
    float *partial_levels; // [row - first_row][head][split]
    PageLayout layout;
    uint32_t sequence_count;
    uint32_t sequence_tiles; // if not 0, every sequence is given this many
    uint32_t first_row;
    uint32_t row_count;
    uint32_t first_key; // the carry stands for those before
    uint32_t end_key;
    uint32_t head_count;
    uint32_t row_heads; // in `qkv`
    uint32_t head_dim;
    uint32_t value_dim;
    uint32_t group;
    uint32_t window_tokens; // if there is none, more than any sequence has
    uint32_t split_count;
    float scale; // for powers of 2

    __device__ batch_sequence sequence(uint32_t index) const
    {
        batch_sequence found = of_turn;
        if (sequences) {
            found = sequences[index];
        }
        return found;
    }

    __device__ size_t query_offset(uint32_t row, uint32_t head) const
    {
        return (size_t{row} * row_heads + head) * head_dim;
    }

    __device__ size_t result_index(uint32_t row, uint32_t head) const
    {
        return size_t{row - first_row} * head_count + head;
    }

    // Numbers tiles of any count to a sequence without a table, at the price of one idle number a
    // sequence at most.
    __host__ __device__ uint32_t tiles_before(uint32_t sequence, uint32_t its_first_row,
                                              uint32_t tile_queries) const
    {
        return (its_first_row - first_row) * group / tile_queries + sequence;
    }

    __device__ uint32_t first_seen_by(uint32_t position) const
    {
        return position < window_tokens ? first_key : position + 1 - window_tokens;
    }

    // The last sequence for which start_of(sequence) <= target.
    template <typename StartOf>
    __device__ uint32_t find_sequence(uint32_t target, StartOf start_of) const
    {
        uint32_t low = 0;
        for (uint32_t high = sequence_count; high - low > 1;) {
            uint32_t middle = (low + high) / 2;
            if (start_of(middle) <= target) {
                low = middle;
            } else {
                high = middle;
            }
        }
        return low;
    }
};

// What a softmax's scores are taken relative to, given the largest. That may be -INFINITY.
__device__ inline float softmax_base(float top)
{
    return top == -INFINITY ? 0 : top;
}

// A query that has seen no key gives zeros.
__device__ inline float softmax_factor(float total)
{
    return total == 0 ? 0 : 1 / total;
}

struct Tile {
    const Attention &launch;
    const int32_t *blocks;
    uint32_t kv_head;
    uint32_t first_row;      // of the sequence
    uint32_t first_position; // of that row
    uint32_t first_query;
    uint32_t query_count;
    uint32_t seen_begin; // the keys that any of its queries sees
    uint32_t seen_end;
    uint32_t split_begin; // this block's share, which begins at a multiple of MATRIX_SIDE
    uint32_t split_end;

    // `first` must be one of the sequence's queries.
    __device__ Tile(const Attention &launch, const batch_sequence &sequence, uint32_t kv_head,
                    uint32_t first, uint32_t most_queries)
        : launch(launch), blocks(launch.blocks + sequence.first_block), kv_head(kv_head),
          first_row(sequence.first_row), first_position(sequence.token_count - sequence.row_count),
          first_query(first),
          query_count(min(most_queries, sequence.row_count * launch.group - first))
    {
        bool is_padding = sequence.token_count == 0;
        seen_begin = is_padding ? 0 : launch.first_seen_by(first_position + first / launch.group);
        seen_end = is_padding ? 0 : first_position + divide_up(first + query_count, launch.group);
        seen_end = min(seen_end, launch.end_key);
        uint32_t begin = seen_begin / MATRIX_SIDE * MATRIX_SIDE;
        uint32_t steps = divide_up(divide_up(seen_end - begin, STEP_KEYS), launch.split_count);
        uint32_t split_keys = max(steps, LEAST_SPLIT_STEPS) * STEP_KEYS;
        split_begin = begin + blockIdx.z * split_keys;
        split_end = min(split_begin + split_keys, seen_end);
    }

    // Queries count from the tile's first in all that follows.
    __device__ uint32_t row_of(uint32_t query) const
    {
        return first_row + (first_query + query) / launch.group;
    }

    __device__ uint32_t head_of(uint32_t query) const
    {
        return kv_head * launch.group + (first_query + query) % launch.group;
    }

    // A query sees a key if this is below reach(). It counts in queries, which saves a division,
    // and wraps around to a huge number for a key that comes later.
    __device__ uint32_t lead(uint32_t query, uint32_t key) const
    {
        return first_query + query - (key - first_position) * launch.group;
    }

    __device__ uint32_t reach() const
    {
        return launch.window_tokens * launch.group;
    }

    // Any block will do for keys past the end, which are never read.
    __device__ uint32_t block_of(uint32_t key) const
    {
        return key < split_end ? blocks[key >> launch.layout.block_shift] : 0;
    }
};

// A split with no keys has only to say so. Tells whether this is one.
__device__ inline bool pass_if_empty(const Tile &tile)
{
    const Attention &launch = tile.launch;
    if (launch.split_count == 1 || tile.split_begin < tile.split_end) {
        return false;
    }
    if (threadIdx.x < tile.query_count) {
        size_t index = launch.result_index(tile.row_of(threadIdx.x), tile.head_of(threadIdx.x));
        launch.partial_levels[index * launch.split_count + blockIdx.z] = -INFINITY;
    }
    return true;
}

// Calls `work` with the launch's tile of this number, unless there is nothing to do for it.
template <uint32_t QUERIES, typename Work>
__device__ void with_tile(const Attention &launch, uint32_t kv_head, uint32_t number, Work work)
{
    static_assert(QUERIES <= ATTENTION_THREADS, "pass_if_empty has a thread for each query");
    auto first_tile_of = [&](uint32_t index) {
        return launch.tiles_before(index, launch.sequence(index).first_row, QUERIES);
    };
    uint32_t index = 0;
    if (launch.sequence_tiles > 0) {
        index = number / launch.sequence_tiles;
        number %= launch.sequence_tiles;
    } else {
        index = launch.find_sequence(number, first_tile_of);
        number -= first_tile_of(index);
    }
    const batch_sequence sequence = launch.sequence(index);
    if (number * QUERIES >= sequence.row_count * launch.group) {
        return;
    }
    const Tile tile(launch, sequence, kv_head, number * QUERIES, QUERIES);
    if (!pass_if_empty(tile)) {
        work(tile);
    }
}

} // namespace model

#endif
