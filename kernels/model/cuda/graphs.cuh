// CUDA graphs. Calls are first only listed, and the list is captured when it is complete, so that
// whatever they prepare on the host happens outside the capture: cuBLASLt's search for an
// algorithm can fail inside one.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_GRAPHS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_GRAPHS_CUH

#include <utility>

#include "kernels/model/cuda/device.cuh"

namespace model
{

inline void graph_begin(device *gpu)
{
    gpu->recording = true;
}

// Thread-local, so that other threads may go on using CUDA.
inline kvf_status capture(device *gpu, const std::vector<std::function<kvf_status()>> &calls,
                          cudaGraph_t *captured)
{
    CUDA_TRY(cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeThreadLocal));
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed; // a kernel is loaded at first use
    cudaThreadExchangeStreamCaptureMode(&mode);
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < calls.size() && status == KVF_OK; i++) {
        status = calls[i]();
    }
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t error = cudaStreamEndCapture(gpu->stream, captured);
    if (status == KVF_OK && error != cudaSuccess) {
        return kv::report(error, "cudaStreamEndCapture");
    }
    return status;
}

inline kvf_status instantiate(device *gpu, cudaGraph_t captured, graph **made)
{
    cudaGraphExec_t executable = nullptr;
    CUDA_TRY(cudaGraphInstantiateWithFlags(&executable, captured, 0));
    *made = &gpu->graphs.emplace_back(graph{executable});
    CUDA_TRY(cudaGraphUpload(executable, gpu->stream)); // or its first launch would
    return KVF_OK;
}

// A capture that fails leaves the device fit to run the same calls directly.
inline kvf_status graph_end(device *gpu, graph **made)
{
    gpu->recording = false;
    auto calls = std::exchange(gpu->recorded, {});
    STATUS_TRY(kept_failure(gpu));
    STATUS_TRY(enter());
    cudaGraph_t captured = nullptr;
    kvf_status status = capture(gpu, calls, &captured);
    if (status == KVF_OK) {
        status = instantiate(gpu, captured, made);
    }
    if (captured) {
        cudaGraphDestroy(captured);
    }
    return status;
}

inline void graph_launch(device *gpu, graph *launched)
{
    enqueue(gpu, [=] {
        CUDA_TRY(cudaGraphLaunch(launched->executable, gpu->stream));
        return KVF_OK;
    });
}

} // namespace model

#endif
