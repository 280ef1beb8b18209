// Chooses the attention kernels for a batch, and their grids. No grid depends on how many tokens a
// sequence has, so a graph serves for any.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ATTEND_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ATTEND_CUH

#include <algorithm>

#include "kernels/model/cuda/attention/catalogue.cuh"
#include "kernels/model/cuda/attention/plain.cuh"
#include "kernels/model/cuda/device.cuh"

namespace model
{

// Each further tile of the decode kernel reads a sequence's keys again.
constexpr uint32_t MAX_DECODE_TILES = 2;

// What counts is the architecture that the code was compiled for, which may be older than the GPU.
inline kvf_status open_attention(device *gpu)
{
    constexpr int ampere = 80;
    cudaFuncAttributes attributes;
    CUDA_TRY(cudaFuncGetAttributes(&attributes, attend_plain<float, false>));
    gpu->has_matrix_kernels = attributes.ptxVersion >= ampere;
    for (const MatrixKernels &kernels : MATRIX_KERNELS) {
        if (gpu->has_matrix_kernels && kernels.type == gpu->params.dtype) {
            STATUS_TRY(grant_shared_memory(kernels.narrow));
            STATUS_TRY(grant_shared_memory(kernels.wide));
        }
    }
    return KVF_OK;
}

// Splits the keys as often as the kernel asks for and the workspace has room for.
inline void launch_tiles(device *gpu, const MatrixKernels &kernels, const AttentionKernel &kernel,
                         Attention run, uint32_t tile_count)
{
    uint32_t results = run.row_count * run.head_count;
    uint32_t room = WORKSPACE_BYTES / sizeof(float) / (run.value_dim + 1);
    uint32_t wanted_splits =
        kernel.wanted_blocks * gpu->multiprocessor_count / (tile_count * run.layout.kv_head_count);
    run.split_count = std::max(1U, std::min({wanted_splits, room / results, MAX_SPLITS}));
    run.partial_values = static_cast<float *>(gpu->workspace);
    run.partial_levels = run.partial_values + size_t{room} * run.value_dim;
    dim3 blocks = kernels.latent_dim > 0
                      ? dim3(tile_count, 1, run.split_count)
                      : dim3(run.layout.kv_head_count, tile_count, run.split_count);
    launch(gpu, "attention", kernel.function, {blocks, ATTENTION_THREADS, kernel.shared_bytes},
           run);
    if (run.split_count > 1) {
        launch(gpu, "merge_splits", kernels.merge,
               {divide_up(results * warps_to_merge(run), ATTENTION_WARPS), ATTENTION_THREADS}, run);
    }
}

inline void attend_run(device *gpu, const MatrixKernels &kernels, Attention run, uint32_t most_rows)
{
    if (run.row_count == 0) {
        return;
    }
    uint32_t most_queries = most_rows * run.group;
    uint32_t narrow_tiles = divide_up(most_queries, kernels.narrow.tile_queries);
    bool are_few = kernels.latent_dim > 0 ? narrow_tiles == 1
                                          : most_rows == 1 || narrow_tiles <= MAX_DECODE_TILES;
    const AttentionKernel &kernel = are_few ? kernels.narrow : kernels.wide;
    uint32_t tile_count =
        run.tiles_before(run.sequence_count, run.first_row + run.row_count, kernel.tile_queries);
    if (are_few || run.row_count == most_rows * run.sequence_count) {
        run.sequence_tiles = divide_up(most_queries, kernel.tile_queries);
        tile_count = run.sequence_count * run.sequence_tiles;
    }
    launch_tiles(gpu, kernels, kernel, run, tile_count);
}

template <bool IS_FP8> void launch_plain(device *gpu, const Attention &run)
{
    with_type(gpu->params.dtype, [&](auto type) {
        using T = decltype(type);
        Grid grid = {dim3(run.row_count, run.head_count), ATTENTION_THREADS,
                     sizeof(PlainMemory<T, IS_FP8>)};
        launch(gpu, "attend_plain", attend_plain<T, IS_FP8>, grid, run);
    });
}

// The first `single_count` sequences have one row each.
inline void attend_all(device *gpu, const attention_shape &shape, const Attention &all,
                       uint32_t single_count, uint32_t most_rows)
{
    const MatrixKernels *kernels = matrix_kernels(gpu->params.dtype, shape);
    if (!kernels || !gpu->has_matrix_kernels) {
        return shape.is_fp8 ? launch_plain<true>(gpu, all) : launch_plain<false>(gpu, all);
    }
    Attention singles = all;
    singles.sequence_count = single_count;
    singles.row_count = single_count;
    attend_run(gpu, *kernels, singles, 1);

    Attention others = all;
    others.sequences += single_count;
    others.sequence_count -= single_count;
    others.first_row += single_count;
    others.row_count -= single_count;
    attend_run(gpu, *kernels, others, most_rows);
}

// It has no sequences yet.
inline Attention attention_for(const device *gpu, const attention_shape &shape, const void *qkv,
                               const void *pages)
{
    Attention all = {};
    all.qkv = qkv;
    all.pages = static_cast<const uint8_t *>(pages);
    all.layout = PageLayout::of(shape, gpu->params.dtype);
    all.end_key = UINT32_MAX;
    all.head_count = shape.head_count;
    all.row_heads = shape.head_count + (shape.latent_dim > 0 ? 0 : 2 * shape.kv_head_count);
    all.head_dim = shape.head_dim;
    all.value_dim = value_dim(&shape);
    all.group = shape.head_count / shape.kv_head_count;
    uint32_t widest = INT32_MAX / all.group; // see Tile::lead
    all.window_tokens = shape.window_tokens == 0 ? widest : std::min(shape.window_tokens, widest);
    all.scale = static_cast<float>(shape.scale * M_LOG2E);
    return all;
}

inline void attend(device *gpu, const batch *step, const attention_shape *shape, const void *qkv,
                   const void *pages, void *out)
{
    Attention all = attention_for(gpu, *shape, qkv, pages);
    all.sequences = step->sequences;
    all.sequence_count = step->sequence_count;
    all.blocks = step->blocks;
    all.row_count = step->row_count;
    all.out = out;
    attend_all(gpu, *shape, all, step->single_count, step->most_rows);
}

// A turn before the last ends on a whole step, so the kernels need no mask for its end.
inline void attend_turn(device *gpu, const turn *keys, const attention_shape *shape,
                        const void *qkv, const void *pages, void *out)
{
    static_assert(TURN_KEY_MULTIPLE % STEP_KEYS == 0);
    uint32_t token_count = keys->first_position + keys->row_count;
    int32_t blocks_before = static_cast<int32_t>(keys->first_key / shape->block_tokens);
    Attention all = attention_for(gpu, *shape, qkv, pages);
    all.of_turn = {keys->first_row, keys->row_count, token_count, -blocks_before};
    all.sequence_count = 1;
    all.blocks = keys->blocks;
    all.first_row = keys->first_row;
    all.row_count = keys->row_count;
    all.first_key = keys->first_key;
    all.end_key = keys->end_key;
    all.carry = keys->carry;
    all.out = keys->end_key == token_count ? out : nullptr;
    attend_all(gpu, *shape, all, 0, keys->row_count);
}

} // namespace model

#endif
