// Attention to latent entries of the full size on the tensor cores, for decode and prefill alike.
// While one block turns scores into weights, the multiprocessor's others have the tensor cores.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_CUH

#include "kernels/model/cuda/attention/latent_warp.cuh"

namespace model
{

// The narrow form is for few queries, where reading the pages is the limit. The wide one has as
// many as a warp's registers hold.
template <bool FP8, bool IS_WIDE> struct LatentForm {
    static constexpr bool IS_FP8 = FP8;
    static constexpr uint32_t BANDS = IS_WIDE ? 2 : 1;
    static constexpr uint32_t RUNS = IS_FP8 ? 2 : 1; // of MATRIX_SIDE keys in a step
    static constexpr uint32_t STAGES = IS_WIDE && !IS_FP8 ? 4 : 3;
    static constexpr uint32_t RESIDENT_BLOCKS = IS_WIDE ? 2 : 3;

    static constexpr uint32_t QUERIES = BANDS * MATRIX_SIDE;
    static constexpr uint32_t LANE_QUERIES = 2 * BANDS;
    static constexpr uint32_t KEY_COUNT = RUNS * MATRIX_SIDE;
};

template <typename T, typename Form> __device__ void latent_tile(const Tile &tile)
{
    constexpr uint32_t ahead = Form::STAGES - 1;
    LatentRing<Form::IS_FP8, Form::RUNS> ring(tile, shared_memory<LatentMemory<Form>>().ring);
#pragma unroll
    for (uint32_t stage = 0; stage < ahead; stage++) {
        ring.refill(stage, tile.split_begin + stage * Form::KEY_COUNT);
    }
    LatentWarp<T, Form> warp(tile);
    await_copies<ahead - 1>();
    __syncthreads(); // the first entries are here

    uint32_t stage = 0;
    for (uint32_t key = tile.split_begin; key < tile.split_end; key += Form::KEY_COUNT) {
        warp.score(ring.panel(stage));
        __syncthreads(); // the scores are there, and every warp is done with the last step
        warp.weigh(ring.panel(stage), key);
        ring.refill(stage == 0 ? ahead : stage - 1, key + ahead * Form::KEY_COUNT);
        await_copies<ahead - 1>();
        __syncthreads(); // the weights are there, and the next entries
        warp.accumulate(ring.panel(stage));
        stage = stage == ahead ? 0 : stage + 1;
    }
    warp.write_results();
}

// In its grid x is the tile. Later tiles see more keys, so they start first.
template <typename T, typename Form>
__global__ __launch_bounds__(ATTENTION_THREADS,
                             Form::RESIDENT_BLOCKS) void attend_latent(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        with_tile<Form::QUERIES>(launch, 0, gridDim.x - 1 - blockIdx.x,
                                 [](const Tile &tile) { latent_tile<T, Form>(tile); });
    }
}

} // namespace model

#endif
