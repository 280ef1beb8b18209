// What a device owns, and how work reaches its stream.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_DEVICE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_DEVICE_CUH

#include <cstdio>
#include <deque>
#include <functional>
#include <vector>

#include "kernels/kv/cuda_calls.cuh"
#include "kernels/model/cuda/gemm_plans.cuh"
#include "kernels/model/ops.h"

struct weight {
    void *values;
    uint32_t row_count;
    uint32_t column_count;
};

struct graph {
    cudaGraphExec_t executable;
};

namespace model
{

inline int device_ordinal = 0;               // a process drives one GPU
constexpr size_t WORKSPACE_BYTES = 32 << 20; // what cuBLAS asks for on Hopper

// Pinned memory that weights pass through.
struct Staging {
    uint8_t *host_bytes;
    cudaEvent_t emptied;
};

struct SliceSurvey;
struct ExpertSpace;

} // namespace model

struct device {
    device_params params;
    char name[sizeof device_facts::name];
    uint32_t device_count;
    uint32_t multiprocessor_count;
    bool has_matrix_kernels;

    cudaStream_t stream;
    cudaEvent_t marks[MARK_COUNT];
    kvf_status failure; // the first; nothing is queued after it
    char failure_text[sizeof kv::last_error];

    bool recording;
    std::vector<std::function<kvf_status()>> recorded;

    model::GemmPlans gemm_plans;
    model::Staging stagings[2];
    uint32_t staging_turn;

    void *workspace;                  // holds nothing from one operation to the next
    void *drawn_rows;                 // [max_draws][max_width]
    float *scores;                    // [max_draws][vocabulary_size]
    model::SliceSurvey *surveys;      // [max_draws][VOCABULARY_SLICES]
    model::ExpertSpace *expert_space; // in host memory

    std::vector<void *> memory;
    std::vector<void *> host_memory;
    std::deque<weight> weights;
    std::deque<graph> graphs;
};

namespace model
{

// Any thread may be the one that drives the device, so each call begins with this.
inline kvf_status enter()
{
    CUDA_TRY(cudaSetDevice(device_ordinal));
    return KVF_OK;
}

// Tells whether all is still well.
inline bool keep_failure(device *gpu, kvf_status status)
{
    if (gpu->failure == KVF_OK && status != KVF_OK) {
        gpu->failure = status;
        snprintf(gpu->failure_text, sizeof gpu->failure_text, "%s", kv::last_error);
    }
    return gpu->failure == KVF_OK;
}

inline kvf_status kept_failure(const device *gpu)
{
    return gpu->failure == KVF_OK ? KVF_OK : kv::refuse(gpu->failure, "%s", gpu->failure_text);
}

// `work` puts something on the stream. For a graph it is called later, so it captures by value.
template <typename Work> void enqueue(device *gpu, Work work)
{
    if (gpu->recording) {
        gpu->recorded.emplace_back(work);
    } else if (keep_failure(gpu, enter())) {
        keep_failure(gpu, work());
    }
}

struct Grid {
    dim3 blocks;
    uint32_t block_threads;
    size_t shared_bytes = 0;
};

// Lets a kernel's `function` be launched with its `shared_bytes`, which may be above 48 KiB.
template <typename Kernel> kvf_status grant_shared_memory(const Kernel &kernel)
{
    CUDA_TRY(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(kernel.shared_bytes)));
    CUDA_TRY(cudaFuncSetAttribute(kernel.function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared));
    return KVF_OK;
}

// Arguments are cast to the kernel's types, which gives `void *` its dtype.
template <typename... Parameters, typename... Arguments>
void launch(device *gpu, const char *name, void (*kernel)(Parameters...), Grid grid,
            Arguments... arguments)
{
    if (grid.blocks.x == 0 || grid.blocks.y == 0) {
        return;
    }
    enqueue(gpu, [=] {
        cudaLaunchConfig_t config = {};
        config.gridDim = grid.blocks;
        config.blockDim = dim3(grid.block_threads);
        config.dynamicSmemBytes = grid.shared_bytes;
        config.stream = gpu->stream;
        cudaError_t error =
            cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...);
        return error == cudaSuccess ? KVF_OK : kv::report(error, name);
    });
}

template <typename T> kvf_status allocate(device *gpu, uint64_t size_bytes, T **memory)
{
    STATUS_TRY(enter());
    CUDA_TRY(cudaMalloc(memory, size_bytes > 0 ? size_bytes : 1));
    gpu->memory.push_back(*memory);
    return KVF_OK;
}

template <typename T> kvf_status allocate_host(device *gpu, uint64_t size_bytes, T **host_memory)
{
    STATUS_TRY(enter());
    CUDA_TRY(cudaMallocHost(host_memory, size_bytes > 0 ? size_bytes : 1));
    gpu->host_memory.push_back(*host_memory);
    return KVF_OK;
}

template <cudaMemcpyKind KIND>
void transfer(device *gpu, void *to, const void *from, uint64_t size_bytes)
{
    if (size_bytes == 0) {
        return;
    }
    enqueue(gpu, [=] {
        CUDA_TRY(cudaMemcpyAsync(to, from, size_bytes, KIND, gpu->stream));
        return KVF_OK;
    });
}

inline void copy_rows(device *gpu, row_copy copy)
{
    enqueue(gpu, [=] {
        CUDA_TRY(cudaMemcpy2DAsync(copy.to, copy.to_stride, copy.from, copy.from_stride,
                                   copy.row_bytes, copy.row_count, cudaMemcpyDeviceToDevice,
                                   gpu->stream));
        return KVF_OK;
    });
}

inline void queue_foreign(device *gpu, foreign_work *work, const void *arguments,
                          size_t argument_bytes)
{
    const char *bytes = static_cast<const char *>(arguments);
    enqueue(gpu, [=, kept = std::vector<char>(bytes, bytes + argument_bytes)] {
        const char *failure = work(kept.data(), gpu->stream);
        return failure ? kv::refuse(KVF_DEVICE_ERROR, "%s", failure) : KVF_OK;
    });
}

inline kvf_status record_event(device *gpu, cudaEvent_t event)
{
    STATUS_TRY(enter());
    CUDA_TRY(cudaEventRecord(event, gpu->stream));
    return KVF_OK;
}

inline kvf_status await_event(cudaEvent_t event)
{
    STATUS_TRY(enter());
    CUDA_TRY(cudaEventSynchronize(event));
    return KVF_OK;
}

inline void mark(device *gpu, uint32_t index)
{
    keep_failure(gpu, record_event(gpu, gpu->marks[index]));
}

inline kvf_status wait(device *gpu, uint32_t index)
{
    keep_failure(gpu, await_event(gpu->marks[index]));
    return kept_failure(gpu);
}

} // namespace model

#endif
