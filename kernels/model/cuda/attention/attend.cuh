// Chooses the attention kernels for a batch, and their grids. No grid depends on how many tokens a
// sequence has, so a graph serves for any.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ATTEND_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ATTEND_CUH

#include <algorithm>

#include "kernels/model/cuda/attention/decode.cuh"
#include "kernels/model/cuda/attention/plain.cuh"
#include "kernels/model/cuda/attention/prefill.cuh"
#include "kernels/model/cuda/device.cuh"

namespace model
{

// Sequences differ in length, so decoding wants several rounds of blocks to even them out.
constexpr uint32_t DECODE_ROUNDS = 4;

// Each further tile of the decode kernel reads a sequence's keys again.
constexpr uint32_t MAX_DECODE_TILES = 2;

struct AttentionKernel {
    void (*function)(Attention);
    size_t shared_bytes;
};

struct MatrixKernels {
    AttentionKernel decode;
    AttentionKernel prefill;
    void (*merge)(Attention);
};

template <typename T, uint32_t DIM>
inline const MatrixKernels MATRIX_KERNELS = {
    {attend_decode<T, DIM>, sizeof(DecodeMemory<T, DIM>)},
    {attend_prefill<T, DIM>, sizeof(PrefillMemory<T, DIM>)},
    merge_splits<T>,
};

constexpr uint32_t MATRIX_HEAD_DIMS[] = {64, 128};

// NULL if there are none.
inline const MatrixKernels *matrix_kernels(dtype type, uint32_t head_dim)
{
    const MatrixKernels *kernels = nullptr;
    with_type(type, [&](auto value) {
        using T = decltype(value);
        if constexpr (!std::is_same_v<T, float>) {
            if (head_dim == MATRIX_HEAD_DIMS[0]) {
                kernels = &MATRIX_KERNELS<T, MATRIX_HEAD_DIMS[0]>;
            } else if (head_dim == MATRIX_HEAD_DIMS[1]) {
                kernels = &MATRIX_KERNELS<T, MATRIX_HEAD_DIMS[1]>;
            }
        }
    });
    return kernels;
}

inline kvf_status grant_shared_memory(const AttentionKernel &kernel)
{
    CUDA_TRY(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(kernel.shared_bytes)));
    CUDA_TRY(cudaFuncSetAttribute(kernel.function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared));
    return KVF_OK;
}

// What counts is the architecture that the code was compiled for, which may be older than the GPU.
inline kvf_status open_attention(device *gpu)
{
    constexpr int ampere = 80;
    cudaFuncAttributes attributes;
    CUDA_TRY(cudaFuncGetAttributes(&attributes, attend_plain<float>));
    gpu->has_matrix_kernels = attributes.ptxVersion >= ampere;
    for (uint32_t head_dim : MATRIX_HEAD_DIMS) {
        const MatrixKernels *kernels = matrix_kernels(gpu->params.dtype, head_dim);
        if (kernels && gpu->has_matrix_kernels) {
            STATUS_TRY(grant_shared_memory(kernels->decode));
            STATUS_TRY(grant_shared_memory(kernels->prefill));
        }
    }
    return KVF_OK;
}

// Splits the keys as often as `wanted_blocks` asks for and the workspace has room for.
inline void launch_tiles(device *gpu, const MatrixKernels &kernels, const AttentionKernel &kernel,
                         Attention run, uint32_t tile_count, uint32_t wanted_blocks)
{
    uint32_t results = run.row_count * run.head_count;
    uint32_t room = WORKSPACE_BYTES / sizeof(float) / (run.head_dim + 1);
    uint32_t wanted_splits = wanted_blocks / (tile_count * run.layout.kv_head_count);
    run.split_count = std::max(1U, std::min({wanted_splits, room / results, MAX_SPLITS}));
    run.partial_values = static_cast<float *>(gpu->workspace);
    run.partial_levels = run.partial_values + size_t{room} * run.head_dim;
    dim3 blocks(run.layout.kv_head_count, tile_count, run.split_count);
    launch(gpu, "attention", kernel.function, {blocks, ATTENTION_THREADS, kernel.shared_bytes},
           run);
    if (run.split_count > 1) {
        launch(gpu, "merge_splits", kernels.merge,
               {divide_up(results, ATTENTION_WARPS), ATTENTION_THREADS}, run);
    }
}

inline void attend_run(device *gpu, const MatrixKernels &kernels, const Attention &run,
                       uint32_t most_rows)
{
    if (run.sequence_count == 0) {
        return;
    }
    uint32_t decode_tiles = divide_up(most_rows * run.group, DECODE_QUERIES);
    if (most_rows == 1 || decode_tiles <= MAX_DECODE_TILES) {
        launch_tiles(gpu, kernels, kernels.decode, run, run.sequence_count * decode_tiles,
                     gpu->multiprocessor_count * DECODE_RESIDENT_BLOCKS * DECODE_ROUNDS);
    } else {
        launch_tiles(gpu, kernels, kernels.prefill, run,
                     tiles_before(run, run.sequence_count, run.first_row + run.row_count),
                     gpu->multiprocessor_count * PREFILL_RESIDENT_BLOCKS);
    }
}

inline Attention whole_batch(const batch &step, const attention_shape &shape)
{
    Attention whole = {};
    whole.sequences = step.sequences;
    whole.blocks = step.blocks;
    whole.layout = PageLayout::of(shape);
    whole.sequence_count = step.sequence_count;
    whole.row_count = step.row_count;
    whole.head_count = shape.head_count;
    whole.head_dim = shape.head_dim;
    whole.group = shape.head_count / shape.kv_head_count;
    uint32_t widest = INT32_MAX / whole.group; // see Tile::lead
    whole.window_tokens = shape.window_tokens == 0 ? widest : std::min(shape.window_tokens, widest);
    whole.scale = static_cast<float>(shape.scale * M_LOG2E);
    return whole;
}

inline void attend(device *gpu, const batch *step, const attention_shape *shape, const void *qkv,
                   const void *pages, void *out)
{
    Attention whole = whole_batch(*step, *shape);
    whole.qkv = qkv;
    whole.pages = pages;
    whole.out = out;
    const MatrixKernels *kernels = matrix_kernels(gpu->params.dtype, shape->head_dim);
    if (!kernels || !gpu->has_matrix_kernels || shape->block_tokens < MATRIX_SIDE ||
        shape->scale <= 0) {
        Grid grid = {dim3(step->row_count, shape->head_count), ATTENTION_THREADS,
                     sizeof(PlainMemory)};
        with_type(gpu->params.dtype, [&](auto type) {
            launch(gpu, "attend_plain", attend_plain<decltype(type)>, grid, whole);
        });
        return;
    }
    Attention singles = whole;
    singles.sequence_count = step->single_count;
    singles.row_count = step->single_count;
    attend_run(gpu, *kernels, singles, 1);

    Attention others = whole;
    others.sequences += step->single_count;
    others.sequence_count -= step->single_count;
    others.first_row = step->single_count;
    others.row_count -= step->single_count;
    attend_run(gpu, *kernels, others, step->most_rows);
}

inline void attend_turn(device *gpu, const turn *, const attention_shape *, const void *,
                        const void *, void *)
{
    keep_failure(gpu, refuse(KVF_UNSUPPORTED, "this operation has no CUDA kernel"));
}

} // namespace model

#endif
