// The code of codec.h in a thread block. In each round a warp has one section, a team one segment,
// and a thread eight columns of it: a piece is one row of those, and a uint2 has a byte for each.
#ifndef KVFERRY_KERNELS_KV_CUDA_CODEC_CUH
#define KVFERRY_KERNELS_KV_CUDA_CODEC_CUH

#include "kernels/kv/codec.h"
#include "kernels/kv/cuda_pages.cuh"

namespace kv
{

constexpr uint32_t WARP_THREADS = 32;
constexpr uint32_t WARPS = BLOCK_THREADS / WARP_THREADS;
constexpr uint32_t PIECE_VALUES = PIECE_BYTES / 2;
constexpr uint32_t MAX_SECTIONS = CODEC_MAX_CELL_BYTES / 2 / CODEC_SECTION_VALUES;
constexpr uint32_t ONES = 0x01010101;
static_assert(THREAD_PIECES == CODEC_ROWS && TEAM_THREADS * PIECE_VALUES == CODEC_COLUMNS);
static_assert(WARP_THREADS / TEAM_THREADS == CODEC_SECTION_SEGMENTS);
static_assert(MAX_SECTIONS <= BLOCK_THREADS && CODEC_MAX_CHANNELS / PIECE_VALUES <= BLOCK_THREADS);

// Lives in shared memory.
struct CodecMemory {
    uint2 tops[CODEC_MAX_CHANNELS / PIECE_VALUES];
    union {
        uint32_t largest[CODEC_MAX_CHANNELS]; // until the tops are chosen
        uint2 drops[WARPS][CODEC_SECTION_VALUES / PIECE_VALUES];
    };
    union {
        uint32_t ends[MAX_SECTIONS + 1]; // of a decoder, after a 0
        uint32_t counts[2][WARPS];       // of an encoder's exceptions; rounds take turns
    };
};

// The top bit of each byte from `top`, and the other bits from `rest`.
__device__ inline uint32_t splice(uint32_t top, uint32_t rest)
{
    return (top & ONES << 7) | (rest & ~(ONES << 7));
}

// Four values, as a byte of each.
struct Quad {
    uint32_t exponents;
    uint32_t rests; // sign and mantissa

    __device__ static Quad split(uint32_t first_two, uint32_t last_two)
    {
        uint32_t lows = __byte_perm(first_two, last_two, 0x6420);
        uint32_t highs = __byte_perm(first_two, last_two, 0x7531);
        return {(highs << 1 & ~ONES) | (lows >> 7 & ONES), splice(highs, lows)};
    }

    __device__ uint2 join() const
    {
        uint32_t lows = splice(exponents << 7, rests);
        uint32_t highs = splice(rests, exponents >> 1);
        return {__byte_perm(lows, highs, 0x5140), __byte_perm(lows, highs, 0x7362)};
    }
};

// What the encoder and the decoder share.
class Coder
{
  protected:
    CodecMemory &memory;
    const codec_layout layout;
    const uint32_t entry_pieces;
    uint8_t *const stored;
    const uint32_t capacity; // in exceptions
    const uint32_t warp = threadIdx.x / WARP_THREADS;
    const uint32_t lane = threadIdx.x % WARP_THREADS;

    __device__ Coder(CodecMemory &memory, const kv_layer &layer, const kv_cell &cell,
                     uint8_t *stored)
        : memory(memory), layout(codec_lay_out(layer.entry_bytes, cell.token_count)),
          entry_pieces(layer.entry_bytes / PIECE_BYTES), stored(stored),
          capacity((cell.coded_bytes - layout.exceptions) / 2)
    {
    }

    // Where this thread's rests of row 0 are. The other rows and the planes follow.
    __device__ uint2 *stored_columns(uint32_t round) const
    {
        uint8_t *segment = stored + layout.segments + segment_of(round) * CODEC_SEGMENT_BYTES;
        return reinterpret_cast<uint2 *>(segment) + threadIdx.x % TEAM_THREADS;
    }

    __device__ uint16_t *exceptions() const
    {
        return reinterpret_cast<uint16_t *>(stored + layout.exceptions);
    }

    // The first of a row's values, in its section.
    __device__ uint32_t place_of(uint32_t row) const
    {
        return lane / TEAM_THREADS * CODEC_SEGMENT_VALUES + row * CODEC_COLUMNS +
               lane % TEAM_THREADS * PIECE_VALUES;
    }

    __device__ uint2 &drops_of(uint32_t row) const
    {
        return memory.drops[warp][place_of(row) / PIECE_VALUES];
    }

    __device__ uint8_t &drop_at(uint32_t place) const
    {
        return reinterpret_cast<uint8_t *>(memory.drops[warp])[place];
    }

    // `piece` is a row's place in its entry, and is moved on to the next row's.
    __device__ uint2 next_tops(uint32_t &piece) const
    {
        uint2 tops = memory.tops[piece];
        piece += TEAM_THREADS % entry_pieces;
        piece -= piece >= entry_pieces ? entry_pieces : 0;
        return tops;
    }
};

class Encoder : Coder
{
    uint64_t marks = 0;  // of this round: a byte for each column, a bit for each exception
    uint32_t rank = 0;   // of this thread's first in the section
    uint32_t listed = 0; // in the rounds before

    template <typename Paged> __device__ void find_largest(const Paged &paged) const
    {
        constexpr uint32_t MAGNITUDES = 0x7fff7fff;
        uint32_t piece = threadIdx.x % entry_pieces;
        uint32_t crews = BLOCK_THREADS / entry_pieces;
        uint32_t crew = threadIdx.x / entry_pieces;
        uint32_t pairs[4] = {};
#pragma unroll 4
        for (uint32_t back = crew * CODEC_SAMPLE_STRIDE; back < layout.token_count && crew < crews;
             back += crews * CODEC_SAMPLE_STRIDE) {
            uint4 values = paged.read((layout.token_count - 1 - back) * entry_pieces + piece);
            pairs[0] = __vmaxu2(pairs[0], values.x & MAGNITUDES);
            pairs[1] = __vmaxu2(pairs[1], values.y & MAGNITUDES);
            pairs[2] = __vmaxu2(pairs[2], values.z & MAGNITUDES);
            pairs[3] = __vmaxu2(pairs[3], values.w & MAGNITUDES);
        }
#pragma unroll
        for (uint32_t i = 0; i < PIECE_VALUES; i++) {
            atomicMax(&memory.largest[i * entry_pieces + piece],
                      pairs[i / 2] >> i % 2 * 16 & 0xffff);
        }
    }

    // The lowest bit of each byte whose drop needs an exception.
    __device__ static uint32_t find_exceptions(uint32_t drops)
    {
        return ((drops >> CODEC_DROP_BITS & ONES * 31) + ONES * 31) >> 5 & ONES;
    }

    // Also notes the marks.
    __device__ void split(uint32_t round, const Pieces &pieces, uint2 *rests, uint2 *drops)
    {
        uint32_t piece = piece_of(round, 0) % entry_pieces;
        uint2 found = {};
#pragma unroll
        for (uint32_t row = 0; row < CODEC_ROWS; row++) {
            Quad left = Quad::split(pieces[row].x, pieces[row].y);
            Quad right = Quad::split(pieces[row].z, pieces[row].w);
            uint2 tops = next_tops(piece);
            rests[row] = {left.rests, right.rests};
            drops[row] = {__vsub4(tops.x, left.exponents), __vsub4(tops.y, right.exponents)};
            found.x |= find_exceptions(drops[row].x) << row;
            found.y |= find_exceptions(drops[row].y) << row;
        }
        marks = segment_of(round) < layout.segment_count ? uint64_t{found.y} << 32 | found.x : 0;
    }

  public:
    // The whole block calls this. It has a barrier before it reads `paged`, and ends with one.
    template <typename Paged>
    __device__ Encoder(CodecMemory &memory, const kv_layer &layer, const kv_cell &cell,
                       uint8_t *stored, const Paged &paged)
        : Coder(memory, layer, cell, stored)
    {
        for (uint32_t i = threadIdx.x; i < layout.channel_count; i += BLOCK_THREADS) {
            memory.largest[i] = 0;
        }
        __syncthreads();
        find_largest(paged);
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < layout.channel_count; i += BLOCK_THREADS) {
            reinterpret_cast<uint8_t *>(memory.tops)[i] =
                codec_top(memory.largest[i % PIECE_VALUES * entry_pieces + i / PIECE_VALUES]);
        }
        __syncthreads();
    }

    // The whole block calls this, in place of all that follows. Thread 0 gets the coded size.
    template <typename Paged> __device__ uint32_t measure(const Paged &paged)
    {
        uint32_t count = 0;
        for (uint32_t round = 0; round * TEAMS < layout.segment_count; round++) {
            Pieces pieces;
            uint2 rests[CODEC_ROWS];
            uint2 drops[CODEC_ROWS];
            paged.read_round(round, pieces);
            split(round, pieces, rests, drops);
            count += __popcll(marks);
        }
        for (uint32_t distance = 1; distance < WARP_THREADS; distance *= 2) {
            count += __shfl_xor_sync(~0U, count, distance);
        }
        if (lane == 0) {
            memory.counts[0][warp] = count;
        }
        __syncthreads();
        for (uint32_t other = 1; other < WARPS; other++) {
            count += memory.counts[0][other];
        }
        return codec_stored_bytes(&layout, count);
    }

    // A barrier must come between this and finish_round.
    __device__ void put(uint32_t round, const Pieces &pieces)
    {
        uint2 rests[CODEC_ROWS];
        uint2 drops[CODEC_ROWS];
        split(round, pieces, rests, drops);
        if (segment_of(round) < layout.segment_count) {
            uint2 *columns = stored_columns(round);
#pragma unroll
            for (uint32_t row = 0; row < CODEC_ROWS; row++) {
                __stcs(columns + row * TEAM_THREADS, rests[row]);
                drops_of(row) = drops[row];
            }
#pragma unroll
            for (uint32_t p = 0; p < CODEC_DROP_BITS; p++) {
                uint2 even = drops[2 * p];
                uint2 odd = drops[2 * p + 1];
                __stcs(columns + (CODEC_ROWS + p) * TEAM_THREADS,
                       uint2{CODEC_PLANE(ONES, p, even.x, odd.x, drops[6].x, drops[7].x),
                             CODEC_PLANE(ONES, p, even.y, odd.y, drops[6].y, drops[7].y)});
            }
        }
        uint32_t through = __popcll(marks);
        for (uint32_t distance = 1; distance < WARP_THREADS; distance *= 2) {
            uint32_t before = __shfl_up_sync(~0U, through, distance);
            through += lane >= distance ? before : 0;
        }
        rank = through - __popcll(marks);
        if (lane == WARP_THREADS - 1) {
            memory.counts[round % 2][warp] = through;
        }
    }

    // There are more exceptions than room only if the pages have changed since they were measured.
    __device__ void finish_round(uint32_t round)
    {
        uint32_t next = listed + rank;
#pragma unroll
        for (uint32_t other = 0; other < WARPS; other++) {
            next += other < warp ? memory.counts[round % 2][other] : 0;
            listed += memory.counts[round % 2][other];
        }
        for (; marks != 0 && next < capacity; marks &= marks - 1) {
            uint32_t bit = __ffsll(static_cast<long long>(marks)) - 1;
            uint32_t place = place_of(bit % 8) + bit / 8;
            exceptions()[next++] = codec_exception(place, drop_at(place));
        }
        uint32_t section = round * WARPS + warp;
        if (lane == WARP_THREADS - 1 && section < layout.section_count) {
            reinterpret_cast<uint32_t *>(stored + layout.ends)[section] = min(next, capacity);
        }
    }

    // The tops, and all the padding: staging memory has other prompts' bytes.
    __device__ void finish() const
    {
        const uint8_t *tops = reinterpret_cast<const uint8_t *>(memory.tops);
        for (uint32_t i = threadIdx.x; i < layout.segments; i += BLOCK_THREADS) {
            if (i < layout.ends || i >= layout.ends + 4 * layout.section_count) {
                stored[i] = i < layout.channel_count ? tops[i] : 0;
            }
        }
        for (uint32_t i = listed + threadIdx.x; i < capacity; i += BLOCK_THREADS) {
            exceptions()[i] = 0;
        }
    }
};

class Decoder : Coder
{
    // Most sections have so few that each thread reads its share at once. A damaged list may name a
    // place twice: either write may then stay, and the checksum is of the one that did.
    __device__ void scatter_exceptions(uint32_t section) const
    {
        uint32_t end = section < layout.section_count ? memory.ends[section + 1] : 0;
        uint32_t begin = section < layout.section_count ? memory.ends[section] : 0;
        for (uint32_t i = begin + lane; i < end; i += 2 * WARP_THREADS) {
            uint32_t first = __ldcs(exceptions() + i);
            uint32_t second =
                __ldcs(exceptions() + (i + WARP_THREADS < end ? i + WARP_THREADS : i));
            drop_at(codec_exception_place(first)) = codec_exception_drop(first);
            drop_at(codec_exception_place(second)) = codec_exception_drop(second);
        }
    }

  public:
    // The whole block calls this, and it ends with a barrier.
    __device__ Decoder(CodecMemory &memory, const kv_layer &layer, const kv_cell &cell,
                       uint8_t *stored)
        : Coder(memory, layer, cell, stored)
    {
        if (threadIdx.x < entry_pieces) {
            memory.tops[threadIdx.x] = reinterpret_cast<const uint2 *>(stored)[threadIdx.x];
        }
        if (threadIdx.x < layout.section_count) {
            uint32_t end = reinterpret_cast<const uint32_t *>(stored + layout.ends)[threadIdx.x];
            memory.ends[threadIdx.x + 1] = min(end, capacity);
        }
        if (threadIdx.x == 0) {
            memory.ends[0] = 0;
        }
#pragma unroll
        for (uint32_t row = 0; row < CODEC_ROWS; row++) {
            drops_of(row) = {};
        }
        __syncthreads();
    }

    __device__ void take(uint32_t round, Pieces &pieces) const
    {
        uint2 rows[CODEC_ROWS + CODEC_DROP_BITS] = {};
        if (segment_of(round) < layout.segment_count) {
#pragma unroll
            for (uint32_t i = 0; i < CODEC_ROWS + CODEC_DROP_BITS; i++) {
                rows[i] = __ldcs(stored_columns(round) + i * TEAM_THREADS);
            }
        }
        scatter_exceptions(round * WARPS + warp);
        __syncwarp();
        const uint2 *planes = rows + CODEC_ROWS;
        uint32_t piece = piece_of(round, 0) % entry_pieces;
#pragma unroll
        for (uint32_t row = 0; row < CODEC_ROWS; row++) {
            uint2 drops = drops_of(row);
            drops_of(row) = {}; // the round's barrier comes before the next scatter
            drops.x |= CODEC_DROP(ONES, row, planes[0].x, planes[1].x, planes[2].x);
            drops.y |= CODEC_DROP(ONES, row, planes[0].y, planes[1].y, planes[2].y);
            uint2 tops = next_tops(piece);
            uint2 left = Quad{__vsub4(tops.x, drops.x), rows[row].x}.join();
            uint2 right = Quad{__vsub4(tops.y, drops.y), rows[row].y}.join();
            pieces[row] = {left.x, left.y, right.x, right.y};
        }
    }
};

} // namespace kv

#endif
