#include "tools/bench/gpu_tools.h"

#include <chrono>
#include <vector>

#include <cublas_v2.h>
#include <cuda_bf16.h>

#include "kernels/kv/cuda_calls.cuh"

namespace
{

cudaStream_t own_stream()
{
    static cudaStream_t stream = [] {
        cudaStream_t created = nullptr;
        cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking);
        return created;
    }();
    return stream;
}

kvf_status finish()
{
    CUDA_TRY(cudaGetLastError());
    CUDA_TRY(cudaStreamSynchronize(own_stream()));
    return KVF_OK;
}

kvf_status allocate(size_t size_bytes, bool on_host, void **memory)
{
    CUDA_TRY(on_host ? cudaMallocHost(memory, size_bytes) : cudaMalloc(memory, size_bytes));
    return KVF_OK;
}

void release(void *memory, bool on_host)
{
    on_host ? cudaFreeHost(memory) : cudaFree(memory);
}

__global__ void fill_values(__nv_bfloat16 *values, size_t count, uint64_t seed)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        uint64_t bits = (i + (seed << 40)) * 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
        values[i] = __float2bfloat16(static_cast<int32_t>(bits >> 32) * 0x1p-31F);
    }
}

kvf_status fill(void *memory, size_t size_bytes, uint64_t seed)
{
    fill_values<<<1024, 256, 0, own_stream()>>>(static_cast<__nv_bfloat16 *>(memory),
                                                size_bytes / sizeof(__nv_bfloat16), seed);
    return finish();
}

kvf_status copy(void *target, const void *source, size_t size_bytes)
{
    CUDA_TRY(cudaMemcpyAsync(target, source, size_bytes, cudaMemcpyDefault, own_stream()));
    return finish();
}

kvf_status copy_pages(void **targets, void **sources, size_t page_bytes, size_t count, bool batched)
{
    if (!batched) {
        for (size_t i = 0; i < count; i++) {
            CUDA_TRY(cudaMemcpyAsync(targets[i], sources[i], page_bytes, cudaMemcpyDefault,
                                     own_stream()));
        }
        return finish();
    }
#if CUDART_VERSION >= 13000
    std::vector<size_t> sizes(count, page_bytes);
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    size_t from = 0;
    CUDA_TRY(cudaMemcpyBatchAsync(targets, sources, sizes.data(), count, &attributes, &from, 1,
                                  own_stream()));
    return finish();
#else
    return KVF_UNSUPPORTED;
#endif
}

// Kept from call to call: allocating and freeing would stall the transfers beside the GEMMs.
struct Matrices {
    static constexpr size_t BYTES = size_t{256} << 20;
    void *memory[3] = {};
    cublasHandle_t handle = nullptr;
    cudaEvent_t marks[2] = {};
};

kvf_status prepare(Matrices &matrices)
{
    for (void *&memory : matrices.memory) {
        CUDA_TRY(cudaMalloc(&memory, Matrices::BYTES));
        fill(memory, Matrices::BYTES, &memory - matrices.memory);
    }
    for (cudaEvent_t &mark : matrices.marks) {
        CUDA_TRY(cudaEventCreateWithFlags(&mark, cudaEventDisableTiming | cudaEventBlockingSync));
    }
    if (cublasCreate(&matrices.handle) != CUBLAS_STATUS_SUCCESS) {
        return kv::report(cudaErrorUnknown, "cublasCreate");
    }
    cublasSetStream(matrices.handle, own_stream());
    return KVF_OK;
}

kvf_status multiply(gemm_shape shape, double seconds, double *rate)
{
    constexpr int GROUP = 16; // two groups are queued at a time, so the stream never runs dry
    static Matrices matrices;
    kvf_status status = matrices.handle ? KVF_OK : prepare(matrices);
    if (status != KVF_OK) {
        return status;
    }
    const float one = 1;
    const float zero = 0;
    auto start = std::chrono::steady_clock::now();
    auto elapsed = [&] {
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    int count = 0;
    for (int turn = 0; elapsed() < seconds; turn ^= 1) {
        for (int i = 0; i < GROUP; i++, count++) {
            if (cublasGemmEx(matrices.handle, CUBLAS_OP_T, CUBLAS_OP_N, shape.columns, shape.rows,
                             shape.depth, &one, matrices.memory[0], CUDA_R_16BF, shape.depth,
                             matrices.memory[1], CUDA_R_16BF, shape.depth, &zero,
                             matrices.memory[2], CUDA_R_16BF, shape.columns, CUBLAS_COMPUTE_32F,
                             CUBLAS_GEMM_DEFAULT) != CUBLAS_STATUS_SUCCESS) {
                return kv::report(cudaErrorUnknown, "cublasGemmEx");
            }
        }
        CUDA_TRY(cudaEventRecord(matrices.marks[turn], own_stream()));
        CUDA_TRY(cudaEventSynchronize(matrices.marks[turn ^ 1]));
    }
    status = finish();
    *rate = 2.0 * shape.rows * shape.columns * shape.depth * count / elapsed() / 1e12;
    return status;
}

__global__ void sleep_ms(uint32_t delay_ms)
{
    for (uint32_t i = 0; i < 2 * delay_ms; i++) {
        __nanosleep(500000);
    }
}

kvf_status copy_later(void *target, const void *source, size_t size_bytes, uint32_t delay_ms,
                      void **stream)
{
    sleep_ms<<<1, 1, 0, own_stream()>>>(delay_ms);
    CUDA_TRY(cudaGetLastError());
    CUDA_TRY(cudaMemcpyAsync(target, source, size_bytes, cudaMemcpyDeviceToDevice, own_stream()));
    *stream = own_stream();
    return KVF_OK;
}

const char *last_error()
{
    return kv::last_error;
}

} // namespace

MODULE_TABLE(gpu_tools) = {
    {KVF_VERSION}, last_error, allocate, release, fill, copy, copy_pages, multiply, copy_later,
};
