// Moves cells between pages and staging memory, one thread block to a cell.
//
// Each launch is wide and short. A model's GEMMs fill every multiprocessor, so our blocks run
// between them, and a narrow kernel that lingered would hold a whole GEMM up.
#ifndef KVFERRY_KERNELS_KV_CUDA_KERNEL_CUH
#define KVFERRY_KERNELS_KV_CUDA_KERNEL_CUH

#include "kernels/kv/batch.h"
#include "kernels/kv/cuda_checksum.cuh"
#include "kernels/kv/shard.h"

namespace kv
{

constexpr uint32_t THREAD_PIECES = SEGMENT_PIECES / TEAM_THREADS;
static_assert(BLOCK_THREADS >= KVF_MAX_CHUNK_TOKENS, "a thread finds the rows of each token");

// All in device memory, but for `checksums`, which is mapped host memory.
struct Launch {
    uint8_t *staging; // the cells' offsets count from here
    const kv_layer *layers;
    const kv_cell *cells;
    const int32_t *slots;
    uint64_t *checksums;
    Secret secret;
};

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
};

// One thread's share of a segment. It issues all its reads before it uses the first.
template <kv_direction DIRECTION, typename Unit>
__device__ ulonglong2 move_pieces(const PagedCell<Unit> &paged, uint4 *stored, uint32_t first,
                                  uint32_t piece_count, const Checksum &checksum)
{
    uint4 pieces[THREAD_PIECES];
#pragma unroll
    for (uint32_t i = 0; i < THREAD_PIECES; i++) {
        uint32_t index = first + i * TEAM_THREADS;
        if (index < piece_count) {
            pieces[i] = DIRECTION == KV_PACK ? paged.read(index) : __ldcs(&stored[index]);
        }
    }
    ulonglong2 sums = {};
#pragma unroll
    for (uint32_t i = 0; i < THREAD_PIECES; i++) {
        uint32_t index = first + i * TEAM_THREADS;
        if (index < piece_count) {
            if (DIRECTION == KV_PACK) {
                __stcs(&stored[index], pieces[i]);
            } else {
                paged.write(index, pieces[i]);
            }
            checksum.add(pieces[i], index, piece_count, sums);
        }
    }
    return sums;
}

template <kv_direction DIRECTION, typename Unit>
__global__ __launch_bounds__(BLOCK_THREADS, 2) void move_cells(const Launch launch)
{
    __shared__ Rows rows;
    __shared__ Checksum checksum;
    const kv_cell cell = launch.cells[blockIdx.x];
    const kv_layer &layer = launch.layers[cell.layer];
    const PagedCell<Unit> paged(rows, layer, cell, launch.slots);
    checksum.start(launch.secret, cell.seed);

    uint4 *stored = reinterpret_cast<uint4 *>(launch.staging + cell.offset);
    uint32_t raw_bytes = cell.token_count * layer.entry_bytes;
    uint32_t stored_bytes = (raw_bytes + CELL_ALIGNMENT - 1) / CELL_ALIGNMENT * CELL_ALIGNMENT;
    uint32_t piece_count = stored_bytes / PIECE_BYTES;
    uint32_t segment_count = (piece_count + SEGMENT_PIECES - 1) / SEGMENT_PIECES;
    for (uint32_t round = 0; round * TEAMS < segment_count; round++) {
        uint32_t segment = round * TEAMS + threadIdx.x / TEAM_THREADS;
        uint32_t first = segment * SEGMENT_PIECES + threadIdx.x % TEAM_THREADS;
        ulonglong2 sums = move_pieces<DIRECTION>(paged, stored, first, piece_count, checksum);
        checksum.finish_round(sums, round, segment_count);
    }
    __syncthreads();

    uint64_t digest = checksum.digest(stored_bytes);
    if (threadIdx.x == 0) {
        launch.checksums[blockIdx.x] = digest;
    }
    if (DIRECTION == KV_UNPACK && digest != cell.checksum) {
        for (uint32_t index = threadIdx.x; index < piece_count; index += BLOCK_THREADS) {
            paged.write(index, uint4{});
        }
    }
}

using Kernel = void (*)(Launch);

template <kv_direction DIRECTION> Kernel kernel_for(uint32_t alignment)
{
    if (alignment >= sizeof(uint4)) {
        return move_cells<DIRECTION, uint4>;
    }
    return alignment >= sizeof(uint32_t) ? move_cells<DIRECTION, uint32_t>
                                         : move_cells<DIRECTION, uint8_t>;
}

inline Kernel choose_kernel(kv_direction direction, uint32_t alignment)
{
    return direction == KV_PACK ? kernel_for<KV_PACK>(alignment) : kernel_for<KV_UNPACK>(alignment);
}

} // namespace kv

#endif
