// Calling CUDA from inside someone else's program.
#ifndef KVFERRY_KERNELS_KV_CUDA_CALLS_CUH
#define KVFERRY_KERNELS_KV_CUDA_CALLS_CUH

#include <cstdio>

#include <cuda.h>
#include <cuda_runtime.h>

#include "kvferry.h"

namespace kv
{

inline thread_local char last_error[512];

inline kvf_status report(cudaError_t error, const char *call)
{
    snprintf(last_error, sizeof last_error, "%s, in %s", cudaGetErrorString(error), call);
    cudaGetLastError(); // or the next launch would report it again
    return error == cudaErrorMemoryAllocation ? KVF_NO_MEMORY : KVF_DEVICE_ERROR;
}

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        cudaError_t error_ = (call);                                                               \
        if (error_ != cudaSuccess) {                                                               \
            return kv::report(error_, #call);                                                      \
        }                                                                                          \
    } while (0)

// Makes a device's primary context current, and then gives the thread back the one that it had,
// or none. Meanwhile our calls do not disturb a graph that another thread is capturing.
class DeviceScope
{
    CUcontext previous = nullptr;
    cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeRelaxed;

  public:
    cudaError_t error;

    explicit DeviceScope(int device)
    {
        cuCtxGetCurrent(&previous);
        error = cudaSetDevice(device);
        cudaThreadExchangeStreamCaptureMode(&capture_mode);
    }

    ~DeviceScope()
    {
        cudaThreadExchangeStreamCaptureMode(&capture_mode);
        cuCtxSetCurrent(previous);
    }

    DeviceScope(const DeviceScope &) = delete;
    DeviceScope &operator=(const DeviceScope &) = delete;
};

} // namespace kv

#endif
