// Latent entries of the full size on their way through shared memory.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_RING_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_RING_CUH

#include "kernels/model/cuda/attention/panel.cuh"

namespace model
{

constexpr uint32_t LATENT_SCALES_PIECE = MAX_LATENT_DIM / PIECE_BYTES; // in fp8

template <bool IS_FP8>
constexpr uint32_t LATENT_ROPE_PIECE = IS_FP8 ? LATENT_SCALES_PIECE + 1 : MAX_LATENT_DIM / PACK;

// A row is a whole entry.
template <bool IS_FP8>
using LatentPanel =
    std::conditional_t<IS_FP8, Fp8Panel<LATENT_ROPE_PIECE<true> + MAX_LATENT_ROPE_DIM / PACK>,
                       Panel<MAX_KEY_DIM>>;

// The whole block calls this for MATRIX_SIDE tokens, which lie in one block. Those past
// the tile's keys become zeros.
template <bool IS_FP8>
__device__ void fetch_latents(const Tile &tile, uint32_t block, uint32_t first_key,
                              LatentPanel<IS_FP8> panel)
{
    constexpr uint32_t row_pieces = LatentPanel<IS_FP8>::ROW_PIECES;
    uint32_t thread = threadIdx.x;
    const uint8_t *entries =
        tile.launch.pages +
        tile.launch.layout.dense_entry<LatentPanel<IS_FP8>::ROW_BYTES>(block, 0, first_key);
    uint32_t seen_rows = first_key < tile.seen_end ? tile.seen_end - first_key : 0;
    if constexpr (IS_FP8) {
        // Entries straddle cache lines, but their run lies in the panel just as in the pages.
        constexpr uint32_t pieces = MATRIX_SIDE * row_pieces;
        uint32_t seen_pieces = min(seen_rows, MATRIX_SIDE) * row_pieces;
        const uint8_t *from = entries + thread * PIECE_BYTES;
#pragma unroll
        for (uint32_t piece = 0; piece < pieces; piece += ATTENTION_THREADS) {
            if (piece + thread < pieces) {
                copy_async(panel.at(0, thread, 0, piece), from + piece * PIECE_BYTES,
                           piece + thread < seen_pieces);
            }
        }
    } else {
        static_assert(ATTENTION_THREADS == MATRIX_SIDE * LINE_PIECES);
        uint32_t row = thread / LINE_PIECES;
        uint32_t own_piece = thread % LINE_PIECES;
        const uint8_t *from = entries + (row * row_pieces + own_piece) * PIECE_BYTES;
#pragma unroll
        for (uint32_t piece = 0; piece < row_pieces; piece += LINE_PIECES) {
            copy_async(panel.at(row, own_piece, 0, piece), from + piece * PIECE_BYTES,
                       row < seen_rows);
        }
    }
}

// Stages of RUNS times MATRIX_SIDE entries. It looks each block up one step before it is needed.
template <bool IS_FP8, uint32_t RUNS> class LatentRing
{
    static constexpr uint32_t KEY_COUNT = RUNS * MATRIX_SIDE;

    const Tile &tile;
    LatentPanel<IS_FP8> ring;
    uint32_t next_blocks[RUNS];

  public:
    __device__ LatentRing(const Tile &tile, const void *memory)
        : tile(tile), ring{shared_address(memory)}
    {
#pragma unroll
        for (uint32_t run = 0; run < RUNS; run++) {
            next_blocks[run] = tile.block_of(tile.split_begin + run * MATRIX_SIDE);
        }
    }

    __device__ LatentPanel<IS_FP8> panel(uint32_t stage) const
    {
        return ring.from_row(stage * KEY_COUNT);
    }

    // For each step's keys in turn. Always makes one group of copies, so that they can be counted.
    __device__ void refill(uint32_t stage, uint32_t first_key)
    {
#pragma unroll
        for (uint32_t run = 0; run < RUNS; run++) {
            uint32_t key = first_key + run * MATRIX_SIDE;
            if (first_key < tile.split_end) {
                fetch_latents<IS_FP8>(tile, next_blocks[run], key,
                                      panel(stage).from_row(run * MATRIX_SIDE));
            }
            next_blocks[run] = tile.block_of(key + KEY_COUNT);
        }
        commit_copies();
    }
};

} // namespace model

#endif
