// XXH3-64 of a cell, computed by one thread block. It equals xxHash's own for inputs that are a
// multiple of 256 bytes long.
//
// XXH3 sums each *segment* of 1 KiB into eight accumulators, and scrambles them between segments.
// Only the scrambling is serial: teams of eight threads sum a segment each, 16 bytes at a time,
// and eight threads then fold those sums in order.
#ifndef KVFERRY_KERNELS_KV_CUDA_CHECKSUM_CUH
#define KVFERRY_KERNELS_KV_CUDA_CHECKSUM_CUH

#include <cstdint>

#define XXH_INLINE_ALL
#define XXH_VECTOR 0 // only its constants are used here
#include <xxhash.h>

namespace kv
{

constexpr uint32_t BLOCK_THREADS = 256;
constexpr uint32_t TEAM_THREADS = 8;
constexpr uint32_t TEAMS = BLOCK_THREADS / TEAM_THREADS;
constexpr uint32_t PIECE_BYTES = sizeof(uint4);
constexpr uint32_t SEGMENT_PIECES = 1024 / PIECE_BYTES;
constexpr uint32_t STRIPE_PIECES = 64 / PIECE_BYTES;
constexpr uint32_t ACCUMULATORS = 8;
constexpr uint32_t SECRET_WORDS = XXH_SECRET_DEFAULT_SIZE / sizeof(uint64_t);

struct Secret {
    uint64_t words[SECRET_WORDS];
};

inline Secret default_secret()
{
    Secret secret;
    memcpy(secret.words, XXH3_kSecret, sizeof secret.words);
    return secret;
}

// Lives in shared memory.
struct Checksum {
    // Where in the secret XXH3 finds the keys of its last steps, in bytes.
    static constexpr uint32_t LAST_STRIPE_KEYS = 121;
    static constexpr uint32_t SCRAMBLE_KEYS = 128;
    static constexpr uint32_t MERGE_KEYS = 11;

    uint64_t keys[SECRET_WORDS + ACCUMULATORS]; // the seeded secret, then the last stripe's keys
    uint64_t sums[2][TEAMS][ACCUMULATORS];      // rounds take turns, which saves a barrier
    uint64_t accumulators[ACCUMULATORS];

    // The whole block calls this, and it ends with a barrier.
    __device__ void start(const Secret &secret, uint64_t seed)
    {
        constexpr uint64_t initial[] = {XXH_PRIME32_3, XXH_PRIME64_1, XXH_PRIME64_2, XXH_PRIME64_3,
                                        XXH_PRIME64_4, XXH_PRIME32_2, XXH_PRIME64_5, XXH_PRIME32_1};
        if (threadIdx.x == 0) {
#pragma unroll
            for (uint32_t i = 0; i < SECRET_WORDS; i++) {
                keys[i] = secret.words[i] + (i % 2 == 0 ? seed : 0 - seed);
            }
#pragma unroll
            for (uint32_t i = 0; i < ACCUMULATORS; i++) {
                keys[SECRET_WORDS + i] = key_at(LAST_STRIPE_KEYS + 8 * i);
                accumulators[i] = initial[i];
            }
        }
        __syncthreads();
    }

    // Adds piece `index` of `count` to a thread's pair of sums.
    __device__ void add(uint4 piece, uint32_t index, uint32_t count, ulonglong2 &pair) const
    {
        bool in_last_stripe = index + STRIPE_PIECES >= count;
        uint32_t stripe = in_last_stripe ? SECRET_WORDS : index % SEGMENT_PIECES / STRIPE_PIECES;
        const uint64_t *key = &keys[stripe + index % STRIPE_PIECES * 2];
        uint64_t low = piece.x | uint64_t{piece.y} << 32;
        uint64_t high = piece.z | uint64_t{piece.w} << 32;
        pair.x += multiply_halves(low ^ key[0]) + high;
        pair.y += multiply_halves(high ^ key[1]) + low;
    }

    // The whole block calls this after each team has summed segment round * TEAMS + team.
    __device__ void finish_round(ulonglong2 pair, uint32_t round, uint32_t segment_count)
    {
        pair.x += __shfl_xor_sync(~0U, pair.x, STRIPE_PIECES);
        pair.y += __shfl_xor_sync(~0U, pair.y, STRIPE_PIECES);
        uint32_t member = threadIdx.x % TEAM_THREADS;
        if (member < STRIPE_PIECES) {
            sums[round % 2][threadIdx.x / TEAM_THREADS][2 * member] = pair.x;
            sums[round % 2][threadIdx.x / TEAM_THREADS][2 * member + 1] = pair.y;
        }
        __syncthreads();
        if (threadIdx.x < ACCUMULATORS) {
            fold(round, segment_count - round * TEAMS);
        }
    }

    // Any thread may call this, after a barrier that follows the last round.
    __device__ uint64_t digest(uint64_t length_bytes) const
    {
        constexpr uint64_t avalanche_prime = 0x165667919E3779F9;
        uint64_t hash = length_bytes * XXH_PRIME64_1;
#pragma unroll
        for (uint32_t i = 0; i < ACCUMULATORS; i += 2) {
            uint64_t a = accumulators[i] ^ key_at(MERGE_KEYS + 8 * i);
            uint64_t b = accumulators[i + 1] ^ key_at(MERGE_KEYS + 8 * i + 8);
            hash += a * b ^ __umul64hi(a, b);
        }
        hash = (hash ^ hash >> 37) * avalanche_prime;
        return hash ^ hash >> 32;
    }

  private:
    __device__ static uint64_t multiply_halves(uint64_t word)
    {
        return uint64_t{static_cast<uint32_t>(word)} * static_cast<uint32_t>(word >> 32);
    }

    // For an offset that is not a multiple of 8.
    __device__ uint64_t key_at(uint32_t offset) const
    {
        uint32_t shift = offset % 8 * 8;
        return keys[offset / 8] >> shift | keys[offset / 8 + 1] << (64 - shift);
    }

    __device__ void fold(uint32_t round, uint32_t segments_left)
    {
        uint64_t accumulator = accumulators[threadIdx.x];
        uint64_t key = keys[SCRAMBLE_KEYS / 8 + threadIdx.x];
#pragma unroll 8
        for (uint32_t team = 0; team < TEAMS; team++) {
            accumulator += sums[round % 2][team][threadIdx.x]; // zero past the end of the cell
            if (team + 1 < segments_left) {
                accumulator = (accumulator ^ accumulator >> 47 ^ key) * XXH_PRIME32_1;
            }
        }
        accumulators[threadIdx.x] = accumulator;
    }
};

} // namespace kv

#endif
