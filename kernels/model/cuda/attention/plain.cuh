// Attention without tensor cores, for any dtype, kind of entry, head size and block size.
//
// A block has one head of one row, and its warps take turns at runs of 32 keys. Each lane scores
// one key of a run, and then sums some packs of columns of all the run's values.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PLAIN_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PLAIN_CUH

#include "kernels/model/cuda/attention/entry.cuh"
#include "kernels/model/cuda/attention/merge.cuh"
#include "kernels/model/cuda/ptx.cuh"

namespace model
{

constexpr uint32_t PLAIN_COLUMNS = WARP_THREADS * PACK; // that a warp sums at once
constexpr uint32_t PLAIN_PACKS = MAX_LATENT_DIM / PLAIN_COLUMNS;
static_assert(MAX_HEAD_DIM <= MAX_LATENT_DIM && MAX_LATENT_DIM <= ATTENTION_THREADS * MERGE_VALUES);

template <typename T, bool IS_FP8> struct PlainMemory {
    float query[MAX_KEY_DIM];
    float values[ATTENTION_WARPS][MAX_LATENT_DIM];
    float levels[ATTENTION_WARPS];
    float weights[ATTENTION_WARPS][WARP_THREADS];
    Entry<T, IS_FP8> entries[ATTENTION_WARPS][WARP_THREADS];
};

template <typename T, bool IS_FP8> struct PlainWarp {
    const Attention &launch;
    PlainMemory<T, IS_FP8> &memory;
    const int32_t *blocks;
    uint32_t kv_head;
    Floats<PACK> sums[PLAIN_PACKS] = {};
    float top = -INFINITY;
    float total = 0; // of this lane's keys only

    __device__ float score(uint32_t key)
    {
        uint32_t block = blocks[key >> launch.layout.block_shift];
        const auto entry = Entry<T, IS_FP8>::at(launch, block, kv_head, key);
        memory.entries[warp_index()][lane_index()] = entry;
        float sum = 0;
#pragma unroll(IS_FP8 ? 1 : 4)
        for (uint32_t column = 0; column < launch.head_dim; column += PACK) {
            sum += dot(load(memory.query + column), entry.read(launch, KEYS, column));
        }
        return sum * launch.scale;
    }

    __device__ void add_values(Floats<PACK> &pack, uint32_t column, uint32_t key_count)
    {
#pragma unroll(IS_FP8 ? 1 : 4)
        for (uint32_t i = 0; i < key_count; i++) {
            add_scaled(pack, memory.entries[warp_index()][i].read(launch, VALUES, column),
                       memory.weights[warp_index()][i]);
        }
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
        memory.weights[warp_index()][lane] = own_weight;
        __syncwarp(); // the run's weights and entries are there
#pragma unroll
        for (uint32_t pack = 0; pack < PLAIN_PACKS; pack++) {
            uint32_t column = pack * PLAIN_COLUMNS + lane * PACK;
            if (column < launch.value_dim) {
                sums[pack] = scaled(sums[pack], shrink);
                add_values(sums[pack], column, key_count);
            }
        }
        __syncwarp(); // before the next run's are written
    }

    __device__ void set_down()
    {
        float whole = across_lanes<Sum>(total);
#pragma unroll
        for (uint32_t pack = 0; pack < PLAIN_PACKS; pack++) {
            store(&memory.values[warp_index()][pack * PLAIN_COLUMNS + lane_index() * PACK],
                  scaled(sums[pack], softmax_factor(whole)));
        }
        if (lane_index() == 0) {
            memory.levels[warp_index()] = top + log2f(whole);
        }
    }
};

// In its grid x is the row and y the head.
template <typename T, bool IS_FP8>
__global__ __launch_bounds__(ATTENTION_THREADS) void attend_plain(const Attention launch)
{
    auto &memory = shared_memory<PlainMemory<T, IS_FP8>>();
    uint32_t row = launch.first_row + blockIdx.x;
    uint32_t head = blockIdx.y;
    const batch_sequence sequence = launch.sequence(launch.find_sequence(
        row, [&](uint32_t index) { return launch.sequence(index).first_row; }));
    static_assert(MAX_KEY_DIM <= ATTENTION_THREADS * PACK);
    if (uint32_t column = threadIdx.x * PACK; column < launch.head_dim) {
        const T *query = static_cast<const T *>(launch.qkv) + launch.query_offset(row, head);
        store(memory.query + column, load(query + column));
    }
    __syncthreads(); // the query is there

    PlainWarp<T, IS_FP8> warp = {launch, memory, launch.blocks + sequence.first_block,
                                 head / launch.group};
    if (sequence.token_count > 0) {
        uint32_t position = sequence.token_count - sequence.row_count + row - sequence.first_row;
        uint32_t end_key = min(position + 1, launch.end_key);
        for (uint32_t key = launch.first_seen_by(position) + warp_index() * WARP_THREADS;
             key < end_key; key += ATTENTION_THREADS) {
            warp.take_run(key, min(WARP_THREADS, end_key - key));
        }
    }
    warp.set_down();
    __syncthreads(); // every warp's result is there

    uint32_t column = threadIdx.x * MERGE_VALUES;
    Partial merged = merge_warps([&](uint32_t other) {
        return Partial{load<MERGE_VALUES>(&memory.values[other][column]), memory.levels[other]};
    });
    const auto result = Result<T>::whole(launch, launch.result_index(row, head), merged.level);
    __syncthreads(); // every thread has read the carried level
    if (column < launch.value_dim) {
        result.write(column, merged.values);
    }
    if (column == 0) {
        result.write_level();
    }
}

} // namespace model

#endif
