// Queries, keys and values in shared memory, and the copies that bring them there.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PANEL_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_PANEL_CUH

#include "kernels/model/cuda/attention/tile.cuh"
#include "kernels/model/cuda/ptx.cuh"

namespace model
{

// Rows of one head's 16-bit values, in *pieces* of 16 bytes. Piece p of row r lies at place
// p ^ (r % 8), so the same piece of eight rows covers all the banks, as do eight pieces of a row.
template <uint32_t DIM> struct Panel {
    static constexpr uint32_t PIECE_BYTES = 16;
    static constexpr uint32_t ROW_PIECES = DIM / PACK;
    static constexpr uint32_t ROW_BYTES = ROW_PIECES * PIECE_BYTES;
    static constexpr uint32_t SWIZZLE = 8;
    static_assert(ROW_PIECES % SWIZZLE == 0 && WARP_THREADS % ROW_PIECES == 0);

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

enum EntryPart {
    KEYS,
    VALUES,
};

// A warp calls this for MATRIX_SIDE tokens, which lie in one block. Those that the tile does not
// see become zeros: a weight of 0 would not cancel a NaN.
template <typename T, uint32_t DIM>
__device__ void fetch_entries(const Tile &tile, EntryPart part, uint32_t block, uint32_t first_key,
                              Panel<DIM> panel)
{
    constexpr uint32_t line_pieces = Panel<DIM>::SWIZZLE; // neighbouring lanes read a cache line
    uint32_t lane_row = lane_index() / line_pieces;
    uint32_t lane_piece = lane_index() % line_pieces;
    size_t entry = tile.launch.layout.entry(block, blockIdx.x, first_key + lane_row);
    const T *from =
        static_cast<const T *>(tile.launch.pages) + (2 * entry + part) * DIM + lane_piece * PACK;
    uint32_t past_begin = first_key + lane_row - tile.seen_begin; // wraps around before it
#pragma unroll
    for (uint32_t row = 0; row < MATRIX_SIDE; row += WARP_THREADS / line_pieces) {
        bool is_seen = past_begin + row < tile.seen_end - tile.seen_begin;
#pragma unroll
        for (uint32_t piece = 0; piece < Panel<DIM>::ROW_PIECES; piece += line_pieces) {
            copy_async(panel.at(lane_row, lane_piece, row, piece),
                       from + row * 2 * DIM + piece * PACK, is_seen);
        }
    }
}

} // namespace model

#endif
