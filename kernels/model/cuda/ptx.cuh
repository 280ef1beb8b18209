// The instructions that C++ does not reach. Copies and matrices need compute capability 8.0.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_PTX_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_PTX_CUH

#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define HAS_MATRIX_INSTRUCTIONS 0
#else
#define HAS_MATRIX_INSTRUCTIONS 1
#endif

namespace model
{

// The block's shared memory, whose size was given at the launch.
template <typename Layout> __device__ Layout &shared_memory()
{
    extern __shared__ __align__(128) uint8_t shared_bytes[];
    return *reinterpret_cast<Layout *>(shared_bytes);
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Value> __device__ Value &shared_at(uint32_t address)
{
    return *static_cast<Value *>(__cvta_shared_to_generic(address));
}

// Two of a word's E4M3 values as a pair of float16, exactly, but divided by FP8_SHRINK.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
constexpr float FP8_SHRINK = 1;

template <uint32_t LOW, uint32_t HIGH> __device__ uint32_t widen_fp8(uint32_t word)
{
    constexpr uint32_t even_then_odd = 0x3120;
    static_assert(HIGH - LOW == 2 || (HIGH - LOW == 1 && LOW % 2 == 0));
    word = HIGH - LOW == 2 ? __byte_perm(word, 0, even_then_odd) : word;
    uint32_t pairs[2];
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(word));
    return pairs[HIGH == 3];
}
#else
constexpr float FP8_SHRINK = 256; // for the difference of the exponents' biases

// Each byte is extended by its sign, and moved to where its exponent ends with float16's.
template <uint32_t LOW, uint32_t HIGH> __device__ uint32_t widen_fp8(uint32_t word)
{
    constexpr uint32_t choice = 0x8080 | LOW * 0x11 | HIGH * 0x1100;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(choice));
    return pair << 7 & 0xbf80bf80U;
}
#endif

__device__ inline float fast_exp2(float power)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

// Starts to copy 16 bytes to shared memory, or else to write as many zeros there.
__device__ inline void copy_async(uint32_t to, const void *from, bool present)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
}

// The same for 4 bytes.
__device__ inline void copy_word_async(uint32_t to, const void *from, bool present)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(to), "l"(__cvta_generic_to_global(from)), "r"(present ? 4 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
__device__ inline void commit_copies()
{
    asm volatile("cp.async.commit_group;" : : : "memory");
}

// Waits for this thread's groups, but for the newest few. Other threads need a barrier too.
template <int GROUPS_LEFT> __device__ void await_copies()
{
    asm volatile("cp.async.wait_group %0;" : : "n"(GROUPS_LEFT) : "memory");
}

// Four matrices of 8 x 8. Lane 8 * i + r gives the address of row r of matrix i.
__device__ inline void load_matrices(uint32_t (&to)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&to)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

#define MULTIPLY_ADD(type)                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// sums (16 x 8) += a (16 x 16) * b (16 x 8), across a warp. sums[i] lies in row
// lane / 4 + 8 * (i / 2) and column 2 * (lane % 4) + i % 2.
template <typename T>
__device__ void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low,
                             uint32_t b_high)
{
    if constexpr (std::is_same_v<T, __half>) {
        MULTIPLY_ADD("f16");
    } else {
        MULTIPLY_ADD("bf16");
    }
}

#undef MULTIPLY_ADD

} // namespace model

#endif
