// Sums and maxima across threads. Their order is fixed, so a run repeats bit for bit.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_REDUCE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_REDUCE_CUH

#include <cstdint>

#include <cuda_runtime.h>

namespace model
{

constexpr uint32_t WARP_THREADS = 32;
constexpr uint32_t MAX_BLOCK_THREADS = 1024;
constexpr uint32_t ALL_LANES = ~0U;

__device__ inline uint32_t lane_index()
{
    return threadIdx.x % WARP_THREADS;
}

__device__ inline uint32_t warp_index()
{
    return threadIdx.x / WARP_THREADS;
}

// The whole warp calls this. The compiler then knows that one register serves all lanes.
__device__ inline uint32_t uniform_warp_index()
{
    return __shfl_sync(ALL_LANES, warp_index(), 0);
}

struct Sum {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Largest {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }

    __device__ uint64_t operator()(uint64_t a, uint64_t b) const
    {
        return a > b ? a : b;
    }
};

// The whole warp calls this. A team is a power of two of neighbouring lanes, and all get its
// result.
template <typename Combine, typename T>
__device__ T across_lanes(T value, uint32_t team_threads = WARP_THREADS)
{
#pragma unroll
    for (uint32_t distance = 1; distance < WARP_THREADS; distance *= 2) {
        if (distance < team_threads) {
            value = Combine()(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
    }
    return value;
}

// Lives in shared memory.
template <typename T> struct BlockReduction {
    T of_warps[MAX_BLOCK_THREADS / WARP_THREADS];

    // The whole block calls this, and every thread gets the result.
    template <typename Combine> __device__ T reduce(Combine, T value, T neutral)
    {
        value = across_lanes<Combine>(value);
        if (lane_index() == 0) {
            of_warps[warp_index()] = value;
        }
        __syncthreads();
        value = lane_index() < blockDim.x / WARP_THREADS ? of_warps[lane_index()] : neutral;
        __syncthreads(); // before the next call writes
        return across_lanes<Combine>(value);
    }
};

} // namespace model

#endif
