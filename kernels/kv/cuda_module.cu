// The module "cuda": its table, and the calls that need no lanes.
#include "kernels/kv/cuda_module.h"

#include <cctype>

#include "kernels/kv/cuda_mover.cuh"

using kv::DeviceScope;

namespace
{

kvf_status fence_create(kv_cuda_mover *mover, void *caller_stream, void **fence)
{
    DeviceScope scope(mover->device);
    CUDA_TRY(scope.error);
    cudaStream_t stream = static_cast<cudaStream_t>(caller_stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    CUDA_TRY(cudaStreamIsCapturing(stream, &capture));
    if (capture != cudaStreamCaptureStatusNone) {
        return kv::refuse(KVF_INVALID, "the stream is capturing a graph");
    }
    cudaEvent_t event = nullptr;
    CUDA_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    cudaError_t error = cudaEventRecord(event, stream);
    if (error != cudaSuccess) {
        cudaEventDestroy(event);
        return kv::report(error, "cudaEventRecord on the caller's stream");
    }
    *fence = event;
    return KVF_OK;
}

// After an error too: the next call will meet it again, and report it.
bool fence_has_passed(kv_cuda_mover *mover, void *fence)
{
    DeviceScope scope(mover->device);
    return cudaEventQuery(static_cast<cudaEvent_t>(fence)) != cudaErrorNotReady;
}

void fence_free(kv_cuda_mover *mover, void *fence)
{
    DeviceScope scope(mover->device);
    cudaEventDestroy(static_cast<cudaEvent_t>(fence));
}

kvf_status pin(int device, void *memory, size_t size_bytes)
{
    DeviceScope scope(device);
    CUDA_TRY(scope.error);
    CUDA_TRY(cudaHostRegister(memory, size_bytes, cudaHostRegisterPortable));
    return KVF_OK;
}

void unpin(int device, void *memory)
{
    DeviceScope scope(device);
    cudaHostUnregister(memory);
}

kvf_status count_devices(int *count)
{
    CUDA_TRY(cudaGetDeviceCount(count));
    return KVF_OK;
}

// Through the driver, which needs no context: the runtime would make one on device 0.
kvf_status locate(const void *pointer, int *device)
{
    int count = 0;
    CUDA_TRY(cudaGetDeviceCount(&count));
    CUdeviceptr address = reinterpret_cast<CUdeviceptr>(pointer);
    unsigned type = 0;
    bool on_device =
        cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS &&
        type == CU_MEMORYTYPE_DEVICE &&
        cuPointerGetAttribute(device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) == CUDA_SUCCESS;
    if (!on_device) {
        *device = -1;
    }
    return KVF_OK;
}

kvf_status describe(int device, kv_cuda_device *description)
{
    DeviceScope scope(device);
    CUDA_TRY(scope.error);
    cudaDeviceProp properties;
    CUDA_TRY(cudaGetDeviceProperties(&properties, device));
    CUDA_TRY(cudaDeviceGetPCIBusId(description->bus_id, sizeof description->bus_id, device));
    for (char *letter = description->bus_id; *letter; letter++) {
        *letter = static_cast<char>(tolower(*letter));
    }
    snprintf(description->name, sizeof description->name, "%s", properties.name);
    description->memory_bytes = properties.totalGlobalMem;
    description->has_kernels = kv::load_kernels() == KVF_OK;
    return KVF_OK;
}

const char *last_error()
{
    return kv::last_error;
}

} // namespace

MODULE_TABLE(kv_cuda) = {
    .header = {KVF_VERSION},
    .last_error = last_error,
    .count_devices = count_devices,
    .describe = describe,
    .locate = locate,
    .pin = pin,
    .unpin = unpin,
    .open = kv::open_mover,
    .close = kv::close_mover,
    .fence_create = fence_create,
    .fence_has_passed = fence_has_passed,
    .fence_free = fence_free,
    .run = kv::run,
};
