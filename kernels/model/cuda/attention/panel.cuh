// Queries, keys and values in shared memory, and the copies that bring them there.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PANEL_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PANEL_CUH

#include "kernels/model/cuda/attention/tile.cuh"
#include "kernels/model/cuda/ptx.cuh"

namespace model
{

constexpr uint32_t PIECE_BYTES = 16;
constexpr uint32_t LINE_PIECES = 8; // a cache line, and all the banks of shared memory

// Rows of one head's 16-bit values, in *pieces* of 16 bytes. Piece p of row r lies at place
// p ^ (r % 8), so the same piece of eight rows covers all the banks, as do eight pieces of a row.
template <uint32_t DIM> struct Panel {
    static constexpr uint32_t ROW_PIECES = DIM / PACK;
    static constexpr uint32_t ROW_BYTES = ROW_PIECES * PIECE_BYTES;
    static constexpr uint32_t SWIZZLE = LINE_PIECES;
    static_assert(ROW_PIECES % SWIZZLE == 0);

    uint32_t address;

    // `row` must be a multiple of SWIZZLE.
    __device__ Panel from_row(uint32_t row) const
    {
        return {address + row * ROW_BYTES};
    }

    // The place of (lane_row + row, lane_piece + piece), where neither sum carries. With `row` and
    // `piece` constant, a lane's places are constant offsets from a few registers.
    __device__ uint32_t at(uint32_t lane_row, uint32_t lane_piece, uint32_t row,
                           uint32_t piece) const
    {
        uint32_t own = lane_row * ROW_BYTES + (lane_piece ^ lane_row % SWIZZLE) * PIECE_BYTES;
        return address + (own ^ (row ^ piece) % SWIZZLE * PIECE_BYTES) + row * ROW_BYTES +
               piece / SWIZZLE * SWIZZLE * PIECE_BYTES;
    }
};

// Rows of fp8 values with their scales behind them. An odd count of pieces spreads the same piece
// of eight rows over all the banks.
template <uint32_t PIECES> struct Fp8Panel {
    static constexpr uint32_t ROW_PIECES = PIECES;
    static constexpr uint32_t ROW_BYTES = ROW_PIECES * PIECE_BYTES;
    static_assert(ROW_PIECES % 2 == 1);

    uint32_t address;

    __device__ Fp8Panel from_row(uint32_t row) const
    {
        return {address + row * ROW_BYTES};
    }

    __device__ uint32_t at(uint32_t lane_row, uint32_t lane_piece, uint32_t row,
                           uint32_t piece) const
    {
        uint32_t own = lane_row * ROW_BYTES + lane_piece * PIECE_BYTES;
        return address + own + (row * ROW_BYTES + piece * PIECE_BYTES);
    }
};

// For keys or for values.
template <uint32_t DIM, bool IS_FP8>
using EntryPanel = std::conditional_t<IS_FP8, Fp8Panel<DIM / PIECE_BYTES + 1>, Panel<DIM>>;

// The whole block calls this. Rows past the tile's queries become zeros.
template <typename T, uint32_t DIM>
__device__ void fetch_queries(const Tile &tile, uint32_t row_count, Panel<DIM> panel)
{
    constexpr uint32_t pieces = Panel<DIM>::ROW_PIECES;
    uint32_t piece = threadIdx.x % pieces;
#pragma unroll 2
    for (uint32_t row = threadIdx.x / pieces; row < row_count; row += ATTENTION_THREADS / pieces) {
        uint32_t query = min(row, tile.query_count - 1);
        size_t offset = tile.launch.query_offset(tile.row_of(query), tile.head_of(query));
        copy_async(panel.at(row, piece, 0, 0),
                   static_cast<const T *>(tile.launch.qkv) + offset + piece * PACK, row == query);
    }
}

// A warp calls this for MATRIX_SIDE tokens, which lie in one block. Those that the tile does not
// see become zeros: a weight of 0 would not cancel a NaN.
template <uint32_t DIM, bool IS_FP8>
__device__ void fetch_entries(const Tile &tile, EntryPart part, uint32_t block, uint32_t first_key,
                              EntryPanel<DIM, IS_FP8> panel)
{
    constexpr uint32_t part_bytes = IS_FP8 ? DIM : 2 * DIM;
    constexpr uint32_t pieces = part_bytes / PIECE_BYTES;
    constexpr uint32_t row_lanes = pieces < LINE_PIECES ? pieces : LINE_PIECES;
    const PageLayout &layout = tile.launch.layout;
    uint32_t lane_row = lane_index() / row_lanes;
    uint32_t lane_piece = lane_index() % row_lanes;
    uint32_t key = first_key + lane_row;
    size_t entry = IS_FP8 ? layout.entry(block, tile.kv_head, key)
                          : layout.dense_entry<2 * part_bytes>(block, tile.kv_head, key);
    const uint8_t *from = tile.launch.pages + entry + part * part_bytes + lane_piece * PIECE_BYTES;
    uint32_t past_begin = key - tile.seen_begin; // wraps around before it
    uint32_t seen_count = tile.seen_end - tile.seen_begin;
#pragma unroll
    for (uint32_t row = 0; row < MATRIX_SIDE; row += WARP_THREADS / row_lanes) {
        bool is_seen = past_begin + row < seen_count;
#pragma unroll
        for (uint32_t piece = 0; piece < pieces; piece += row_lanes) {
            copy_async(panel.at(lane_row, lane_piece, row, piece),
                       from + row * 2 * part_bytes + piece * PIECE_BYTES, is_seen);
        }
    }
    if (uint32_t row = lane_index(); IS_FP8 && row < MATRIX_SIDE) {
        copy_word_async(panel.at(row, 0, 0, pieces),
                        tile.launch.pages + layout.scales(block, tile.kv_head, first_key + row),
                        first_key + row - tile.seen_begin < seen_count);
    }
}

} // namespace model

#endif
