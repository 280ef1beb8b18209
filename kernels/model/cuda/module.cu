// The module "model_cuda": opens and closes the device, and fills the table of kernels/model/ops.h.
#include <new>

#include "kernels/model/cuda/attention/attend.cuh"
#include "kernels/model/cuda/experts/experts.cuh"
#include "kernels/model/cuda/graphs.cuh"
#include "kernels/model/cuda/latent_write.cuh"
#include "kernels/model/cuda/linear.cuh"
#include "kernels/model/cuda/rope.cuh"
#include "kernels/model/cuda/sampling/sample.cuh"
#include "kernels/model/cuda/up_projection.cuh"
#include "kernels/model/cuda/weights.cuh"

using namespace model;

namespace
{

kvf_status find_gpu(uint32_t index, int &count)
{
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        return kv::refuse(KVF_UNAVAILABLE, "CUDA finds no GPU with a fit driver: %s",
                          cudaGetErrorString(error));
    }
    if (count == 0) {
        return kv::refuse(KVF_UNAVAILABLE, "CUDA finds no GPU");
    }
    device_ordinal = static_cast<int>(index % count);
    return enter();
}

kvf_status read_properties(device *gpu)
{
    constexpr int ampere = 8;
    cudaDeviceProp properties;
    CUDA_TRY(cudaGetDeviceProperties(&properties, device_ordinal));
    snprintf(gpu->name, sizeof gpu->name, "%s", properties.name);
    gpu->multiprocessor_count = properties.multiProcessorCount;
    if (gpu->params.dtype == DTYPE_BFLOAT16 && properties.major < ampere) {
        return kv::refuse(KVF_UNSUPPORTED, "%s cannot compute in bfloat16: use float16 or float32",
                          gpu->name);
    }
    return KVF_OK;
}

kvf_status set_up(device *gpu)
{
    STATUS_TRY(read_properties(gpu));
    CUDA_TRY(cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking));
    for (cudaEvent_t &event : gpu->marks) {
        CUDA_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    }
    for (Staging &staging : gpu->stagings) {
        CUDA_TRY(cudaEventCreateWithFlags(&staging.emptied, cudaEventDisableTiming));
    }
    STATUS_TRY(allocate(gpu, WORKSPACE_BYTES, &gpu->workspace));
    STATUS_TRY(open_attention(gpu));
    STATUS_TRY(open_sampling(gpu));
    STATUS_TRY(open_experts(gpu));
    return open_linear(gpu);
}

void destroy_event(cudaEvent_t event)
{
    if (event) {
        cudaEventDestroy(event);
    }
}

// Also takes a device that was only partly set up.
void close_device(device *gpu)
{
    if (!gpu) {
        return;
    }
    cudaSetDevice(device_ordinal);
    if (gpu->stream) {
        cudaStreamSynchronize(gpu->stream);
        cudaStreamDestroy(gpu->stream);
    }
    for (const graph &made : gpu->graphs) {
        cudaGraphExecDestroy(made.executable);
    }
    gpu->recorded.clear();
    gpu->gemm_plans.close();
    for (cudaEvent_t event : gpu->marks) {
        destroy_event(event);
    }
    for (const Staging &staging : gpu->stagings) {
        destroy_event(staging.emptied);
    }
    for (void *memory : gpu->memory) {
        cudaFree(memory);
    }
    for (void *memory : gpu->host_memory) {
        cudaFreeHost(memory);
    }
    delete gpu;
}

kvf_status open_device(const device_params *params, device **opened)
{
    int count = 0;
    STATUS_TRY(find_gpu(params->index, count));
    device *gpu = new (std::nothrow) device{};
    if (!gpu) {
        return kv::report(cudaErrorMemoryAllocation, "new");
    }
    gpu->params = *params;
    gpu->device_count = count;
    kvf_status status = set_up(gpu);
    if (status != KVF_OK) {
        close_device(gpu);
        return status;
    }
    *opened = gpu;
    return KVF_OK;
}

kvf_status find_free_bytes(uint64_t *free_bytes)
{
    size_t unused = 0;
    size_t total = 0;
    STATUS_TRY(enter());
    CUDA_TRY(cudaMemGetInfo(&unused, &total));
    *free_bytes = unused;
    return KVF_OK;
}

void describe(device *gpu, device_facts *facts)
{
    *facts = {};
    snprintf(facts->name, sizeof facts->name, "%s", gpu->name);
    facts->memory = KVF_MEMORY_CUDA;
    facts->activation_dtype = gpu->params.dtype;
    facts->device_count = gpu->device_count;
    keep_failure(gpu, find_free_bytes(&facts->free_bytes));
}

const char *last_error()
{
    return kv::last_error;
}

} // namespace

MODULE_TABLE(model_ops) = {
    .header = {KVF_VERSION},
    .last_error = last_error,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .allocate = allocate<void>,
    .allocate_host = allocate_host<void>,
    .upload = transfer<cudaMemcpyHostToDevice>,
    .download = transfer<cudaMemcpyDeviceToHost>,
    .copy_rows = copy_rows,
    .queue = queue_foreign,
    .weight_create = weight_create,
    .mark = mark,
    .wait = model::wait,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .embed = embed,
    .rope_angles = rope_angles,
    .add_norm = add_norm,
    .linear = linear,
    .rope_write = rope_write,
    .latent_write = latent_write,
    .absorb_queries = absorb_queries,
    .expand_values = expand_values,
    .attend = attend,
    .attend_turn = attend_turn,
    .experts_create = experts_create,
    .add_experts = add_experts,
    .gate = gate,
    .logits = logits,
    .sample = sample,
};
