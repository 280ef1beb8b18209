// A cell as it lies in the caller's pages, in pieces of 16 bytes.
#ifndef KVFERRY_KERNELS_KV_CUDA_PAGES_CUH
#define KVFERRY_KERNELS_KV_CUDA_PAGES_CUH

#include "kernels/kv/batch.h"
#include "kernels/kv/cuda_checksum.cuh"

namespace kv
{

constexpr uint32_t THREAD_PIECES = SEGMENT_PIECES / TEAM_THREADS;
static_assert(BLOCK_THREADS >= KVF_MAX_CHUNK_TOKENS, "a thread finds the rows of each token");

// One thread's share of a segment: every eighth piece, from the one of its place in the team.
using Pieces = uint4[THREAD_PIECES];

__device__ inline uint32_t segment_of(uint32_t round)
{
    return round * TEAMS + threadIdx.x / TEAM_THREADS;
}

__device__ inline uint32_t piece_of(uint32_t round, uint32_t i)
{
    return segment_of(round) * SEGMENT_PIECES + threadIdx.x % TEAM_THREADS + i * TEAM_THREADS;
}

// For each token and part: the part's address less its offset in the entry, or 0 for no slot.
using Rows = uintptr_t[KVF_MAX_CHUNK_TOKENS][KVF_MAX_PARTS];

// Finds a cell's bytes in the pages. A Unit is the widest access that the layout allows.
template <typename Unit> class PagedCell
{
    static constexpr uint32_t UNITS = PIECE_BYTES / sizeof(Unit);

    // (unit * reciprocal) >> 40 divides exactly while unit * entry_units < 2^40, which holds for
    // 256 tokens of up to 64 KiB. Larger entries come one to a cell.
    static constexpr uint32_t RECIPROCAL_BITS = 40;

    union Piece {
        uint4 whole;
        Unit units[UNITS];
    };

    Rows &rows;
    uint32_t entry_units;
    uint32_t cell_units;
    uint64_t reciprocal;
    uint32_t part_ends[KVF_MAX_PARTS];

    __device__ Unit *find(uint32_t unit) const
    {
        if (unit >= cell_units) {
            return nullptr;
        }
        uint32_t token = unit * reciprocal >> RECIPROCAL_BITS;
        uint32_t offset = (unit - token * entry_units) * sizeof(Unit);
        uint32_t part = 0;
#pragma unroll
        for (uint32_t i = 0; i + 1 < KVF_MAX_PARTS; i++) {
            part += offset >= part_ends[i];
        }
        uintptr_t row = rows[token][part];
        return row == 0 ? nullptr : reinterpret_cast<Unit *>(row + offset);
    }

  public:
    // The whole block calls this; a barrier must follow.
    __device__ PagedCell(Rows &rows, const kv_layer &layer, const kv_cell &cell,
                         const int32_t *slots)
        : rows(rows), entry_units(layer.entry_bytes / sizeof(Unit)),
          cell_units(entry_units * cell.token_count),
          reciprocal(cell.token_count == 1 ? 0 : (uint64_t{1} << RECIPROCAL_BITS) / entry_units + 1)
    {
        int32_t slot =
            threadIdx.x < cell.token_count ? slots[cell.first_slot + threadIdx.x] : KV_NO_SLOT;
        uint32_t block = static_cast<uint32_t>(slot) / layer.block_tokens;
        uint32_t place = static_cast<uint32_t>(slot) % layer.block_tokens;
        uint32_t offset = 0;
#pragma unroll
        for (uint32_t i = 0; i < KVF_MAX_PARTS; i++) {
            uint8_t *address = kv_part_address(&layer.parts[i], block, place, cell.head);
            rows[threadIdx.x][i] =
                slot == KV_NO_SLOT ? 0 : reinterpret_cast<uintptr_t>(address) - offset;
            offset += layer.parts[i].entry_bytes; // 0 for the parts not in use
            part_ends[i] = offset;
        }
    }

    // Past the last token it gives zeros. Streaming accesses spare the model's data in the cache.
    __device__ uint4 read(uint32_t index) const
    {
        Piece piece = {};
#pragma unroll
        for (uint32_t i = 0; i < UNITS; i++) {
            if (const Unit *unit = find(index * UNITS + i)) {
                piece.units[i] = __ldcs(unit);
            }
        }
        return piece.whole;
    }

    __device__ void write(uint32_t index, uint4 value) const
    {
        Piece piece = {value};
#pragma unroll
        for (uint32_t i = 0; i < UNITS; i++) {
            if (Unit *unit = find(index * UNITS + i)) {
                __stcs(unit, piece.units[i]);
            }
        }
    }

    // It issues all its reads before the first is used.
    __device__ void read_round(uint32_t round, Pieces &pieces) const
    {
#pragma unroll
        for (uint32_t i = 0; i < THREAD_PIECES; i++) {
            pieces[i] = read(piece_of(round, i));
        }
    }
};

} // namespace kv

#endif
