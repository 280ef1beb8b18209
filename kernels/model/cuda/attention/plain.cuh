// Attention without tensor cores, for any dtype, head size and block size.
//
// A block has one head of one row, and its warps take turns at runs of 32 keys. Each lane scores
// one key of a run, and then sums one pack of columns of all the run's values.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PLAIN_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PLAIN_CUH

#include "kernels/model/cuda/attention/merge.cuh"
#include "kernels/model/cuda/ptx.cuh"

namespace model
{

static_assert(MAX_HEAD_DIM <= WARP_THREADS * PACK);

struct PlainMemory {
    float query[MAX_HEAD_DIM];
    float values[ATTENTION_WARPS][MAX_HEAD_DIM];
    float levels[ATTENTION_WARPS];
    float weights[ATTENTION_WARPS][WARP_THREADS];
    size_t offsets[ATTENTION_WARPS][WARP_THREADS]; // of the keys in the pages
};

template <typename T> struct PlainWarp {
    const Attention &launch;
    PlainMemory &memory;
    const int32_t *blocks;
    uint32_t kv_head;
    Floats<PACK> sums = {};
    float top = -INFINITY;
    float total = 0; // of this lane's keys only

    __device__ float score(uint32_t key)
    {
        size_t entry = launch.layout.entry(blocks[key >> launch.layout.block_shift], kv_head, key);
        size_t offset = 2 * entry * launch.head_dim;
        memory.offsets[warp_index()][lane_index()] = offset;
        const T *values = static_cast<const T *>(launch.pages) + offset;
        float sum = 0;
#pragma unroll 4
        for (uint32_t column = 0; column < launch.head_dim; column += PACK) {
            sum += dot(load(memory.query + column), load(values + column));
        }
        return sum * launch.scale;
    }

    __device__ void take_run(uint32_t first_key, uint32_t key_count)
    {
        uint32_t lane = lane_index();
        float own = lane < key_count ? score(first_key + lane) : -INFINITY;
        float new_top = fmaxf(top, across_lanes<Largest>(own));
        float shrink = exp2f(top - softmax_base(new_top));
        float own_weight = exp2f(own - softmax_base(new_top));
        top = new_top;
        total = total * shrink + own_weight;
        sums = scaled(sums, shrink);
        memory.weights[warp_index()][lane] = own_weight;
        __syncwarp(); // the run's weights and offsets are there
        if (lane * PACK < launch.head_dim) {
            const T *values = static_cast<const T *>(launch.pages) + launch.head_dim + lane * PACK;
#pragma unroll 4
            for (uint32_t i = 0; i < key_count; i++) {
                add_scaled(sums, load(values + memory.offsets[warp_index()][i]),
                           memory.weights[warp_index()][i]);
            }
        }
        __syncwarp(); // before the next run's are written
    }

    __device__ void set_down()
    {
        float whole = across_lanes<Sum>(total);
        store(&memory.values[warp_index()][lane_index() * PACK],
              scaled(sums, softmax_factor(whole)));
        if (lane_index() == 0) {
            memory.levels[warp_index()] = top + log2f(whole);
        }
    }
};

// In its grid x is the row and y the head.
template <typename T>
__global__ __launch_bounds__(ATTENTION_THREADS) void attend_plain(const Attention launch)
{
    auto &memory = shared_memory<PlainMemory>();
    uint32_t row = launch.first_row + blockIdx.x;
    uint32_t head = blockIdx.y;
    const batch_sequence sequence = launch.sequences[launch.find_sequence(
        row, [&](uint32_t index) { return launch.sequences[index].first_row; })];
    uint32_t column = threadIdx.x * MERGE_VALUES;
    if (column < launch.head_dim) {
        const T *query = static_cast<const T *>(launch.qkv) + launch.query_offset(row, head);
        store(memory.query + column, load<MERGE_VALUES>(query + column));
    }
    __syncthreads(); // the query is there

    PlainWarp<T> warp = {launch, memory, launch.blocks + sequence.first_block, head / launch.group};
    if (sequence.token_count > 0) {
        uint32_t position = sequence.token_count - sequence.row_count + row - sequence.first_row;
        for (uint32_t key = launch.first_seen_by(position) + warp_index() * WARP_THREADS;
             key <= position; key += ATTENTION_THREADS) {
            warp.take_run(key, min(WARP_THREADS, position + 1 - key));
        }
    }
    warp.set_down();
    __syncthreads(); // every warp's result is there

    if (column < launch.head_dim) {
        Partial merged = merge_warps([&](uint32_t other) {
            return Partial{load<MERGE_VALUES>(&memory.values[other][column]), memory.levels[other]};
        });
        size_t index = size_t{row} * launch.head_count + head;
        store(static_cast<T *>(launch.out) + index * launch.head_dim + column, merged.values);
    }
}

} // namespace model

#endif
