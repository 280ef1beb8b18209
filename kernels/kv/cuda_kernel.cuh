// Moves cells between pages and staging memory, one thread block to a cell.
//
// Each launch is wide and short. A model's GEMMs fill every multiprocessor, so our blocks run
// between them, and a narrow kernel that lingered would hold a whole GEMM up.
#ifndef KVFERRY_KERNELS_KV_CUDA_KERNEL_CUH
#define KVFERRY_KERNELS_KV_CUDA_KERNEL_CUH

#include "kernels/kv/cuda_codec.cuh"

namespace kv
{

// All in device memory, but for `results`, which is mapped host memory.
struct Launch {
    uint8_t *staging; // the cells' offsets count from here
    const kv_layer *layers;
    const kv_cell *cells;
    const int32_t *slots;
    uint64_t *results;
    Secret secret;
};

// The stored side of a cell that is not coded, in the manner of an Encoder and a Decoder.
struct RawCell {
    uint4 *stored;
    uint32_t piece_count;

    __device__ void take(uint32_t round, Pieces &pieces) const
    {
#pragma unroll
        for (uint32_t i = 0; i < THREAD_PIECES; i++) {
            if (piece_of(round, i) < piece_count) {
                pieces[i] = __ldcs(&stored[piece_of(round, i)]);
            }
        }
    }

    __device__ void put(uint32_t round, const Pieces &pieces) const
    {
#pragma unroll
        for (uint32_t i = 0; i < THREAD_PIECES; i++) {
            if (piece_of(round, i) < piece_count) {
                __stcs(&stored[piece_of(round, i)], pieces[i]);
            }
        }
    }

    __device__ void finish_round(uint32_t) const
    {
    }
};

// What is hashed is what the pages have, so the checksum vouches for the code too.
template <kv_direction DIRECTION, typename Unit, typename Stored>
__device__ void move_rounds(const PagedCell<Unit> &paged, Stored &&stored, uint32_t piece_count,
                            Checksum &checksum)
{
    uint32_t segment_count = (piece_count + SEGMENT_PIECES - 1) / SEGMENT_PIECES;
    for (uint32_t round = 0; round * TEAMS < segment_count; round++) {
        Pieces pieces;
        if constexpr (DIRECTION == KV_PACK) {
            paged.read_round(round, pieces);
            stored.put(round, pieces);
        } else {
            stored.take(round, pieces);
        }
        ulonglong2 sums = {};
#pragma unroll
        for (uint32_t i = 0; i < THREAD_PIECES; i++) {
            uint32_t index = piece_of(round, i);
            if (index < piece_count) {
                if constexpr (DIRECTION == KV_UNPACK) {
                    paged.write(index, pieces[i]);
                }
                checksum.add(pieces[i], index, piece_count, sums);
            }
        }
        checksum.finish_round(sums, round, segment_count);
        if constexpr (DIRECTION == KV_PACK) {
            stored.finish_round(round);
        }
    }
}

template <kv_direction DIRECTION, typename Unit>
__global__ __launch_bounds__(BLOCK_THREADS, 2) void move_cells(const Launch launch)
{
    __shared__ Rows rows;
    __shared__ Checksum checksum;
    __shared__ CodecMemory memory;
    const kv_cell cell = launch.cells[blockIdx.x];
    const kv_layer &layer = launch.layers[cell.layer];
    const PagedCell<Unit> paged(rows, layer, cell, launch.slots);
    checksum.start(launch.secret, cell.seed);

    uint8_t *stored = launch.staging + cell.offset;
    uint32_t padded_bytes = codec_padded(cell.token_count * layer.entry_bytes, CELL_ALIGNMENT);
    uint32_t piece_count = padded_bytes / PIECE_BYTES;
    if (cell.coded_bytes == 0) {
        move_rounds<DIRECTION>(paged, RawCell{reinterpret_cast<uint4 *>(stored), piece_count},
                               piece_count, checksum);
    } else if constexpr (DIRECTION == KV_PACK) {
        Encoder encoder(memory, layer, cell, stored, paged);
        move_rounds<DIRECTION>(paged, encoder, piece_count, checksum);
        encoder.finish();
    } else {
        move_rounds<DIRECTION>(paged, Decoder(memory, layer, cell, stored), piece_count, checksum);
    }
    __syncthreads();

    uint64_t digest = checksum.digest(padded_bytes);
    if (threadIdx.x == 0) {
        launch.results[blockIdx.x] = digest;
    }
    if (DIRECTION == KV_UNPACK && digest != cell.checksum) {
        for (uint32_t index = threadIdx.x; index < piece_count; index += BLOCK_THREADS) {
            paged.write(index, uint4{});
        }
    }
}

template <typename Unit>
__global__ __launch_bounds__(BLOCK_THREADS, 2) void measure_cells(const Launch launch)
{
    __shared__ Rows rows;
    __shared__ CodecMemory memory;
    const kv_cell cell = launch.cells[blockIdx.x];
    const kv_layer &layer = launch.layers[cell.layer];
    const PagedCell<Unit> paged(rows, layer, cell, launch.slots);
    uint32_t coded_bytes = Encoder(memory, layer, cell, nullptr, paged).measure(paged);
    if (threadIdx.x == 0) {
        launch.results[blockIdx.x] = coded_bytes;
    }
}

using Kernel = void (*)(Launch);

template <typename Unit> Kernel kernel_for(kv_direction direction, bool measures)
{
    if (direction == KV_UNPACK) {
        return move_cells<KV_UNPACK, Unit>;
    }
    return measures ? measure_cells<Unit> : move_cells<KV_PACK, Unit>;
}

inline Kernel choose_kernel(kv_direction direction, bool measures, uint32_t alignment)
{
    if (alignment >= sizeof(uint4)) {
        return kernel_for<uint4>(direction, measures);
    }
    return alignment >= sizeof(uint32_t) ? kernel_for<uint32_t>(direction, measures)
                                         : kernel_for<uint8_t>(direction, measures);
}

} // namespace kv

#endif
