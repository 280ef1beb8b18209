// Calling CUDA from inside someone else's program.
#ifndef KVFERRY_KERNELS_KV_CUDA_CALLS_CUH
#define KVFERRY_KERNELS_KV_CUDA_CALLS_CUH

#include <cstdarg>
#include <cstdio>

#include <cuda.h>
#include <cuda_runtime.h>

#include "kvferry.h"

namespace kv
{

inline thread_local char last_error[512];

// Sets last_error, and returns `status`.
__attribute__((format(printf, 2, 3))) inline kvf_status refuse(kvf_status status,
                                                               const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

inline kvf_status report(cudaError_t error, const char *call)
{
    cudaGetLastError(); // or the next launch would report it again
    return refuse(error == cudaErrorMemoryAllocation ? KVF_NO_MEMORY : KVF_DEVICE_ERROR,
                  "%s, in %s", cudaGetErrorString(error), call);
}

#define STATUS_TRY(call)                                                                           \
    do {                                                                                           \
        kvf_status status_ = (call);                                                               \
        if (status_ != KVF_OK) {                                                                   \
            return status_;                                                                        \
        }                                                                                          \
    } while (0)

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
