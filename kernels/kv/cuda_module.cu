// Drives the kernels and the copy engines: pages <-> staging memory <-> the pinned pool.
#include "kernels/kv/cuda_module.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "kernels/kv/cuda_calls.cuh"
#include "kernels/kv/cuda_kernel.cuh"

using kv::DeviceScope;

namespace
{

constexpr size_t FIRST_PLAN_BYTES = 256 << 10;
constexpr size_t SPANS_PER_CALL = 256;

// Batches that measure go a way of their own, with no staging memory and one stream.
constexpr kv_direction MEASURING = KV_DIRECTIONS;

struct Lane {
    uint8_t *staging;
    size_t staging_bytes;
    uint8_t *host_plan; // pinned: the batch's layers, cells and slots, then its results
    uint8_t *device_plan;
    size_t plan_bytes;
    cudaEvent_t handed_over; // from one of the two streams to the other
    cudaEvent_t done;        // waiting for it sleeps
    cudaEvent_t done_spinning;
};

// The lanes of a direction share two streams, so batches cross the bus in the order of arrival.
struct Direction {
    std::mutex queueing;
    cudaStream_t copies;
    cudaStream_t kernels;
    Lane lanes[KV_CUDA_LANES];
};

// Where the parts of a batch's plan begin.
struct PlanLayout {
    size_t cells;
    size_t slots;
    size_t results;
    size_t end;

    explicit PlanLayout(const kv_batch &batch)
        : cells(batch.layer_count * sizeof(kv_layer)),
          slots(cells + batch.cell_count * sizeof(kv_cell)),
          results(slots + (batch.slot_count + batch.slot_count % 2) * sizeof(int32_t)),
          end(results + batch.cell_count * sizeof(uint64_t))
    {
    }
};

} // namespace

struct kv_cuda_mover {
    int device;
    Direction directions[KV_DIRECTIONS + 1];
};

namespace
{

// Growing synchronises the device, but only a cell or a plan of unusual size needs it.
kvf_status reserve(Lane &lane, size_t staging_bytes, size_t plan_bytes)
{
    if (staging_bytes > lane.staging_bytes) {
        cudaFree(std::exchange(lane.staging, nullptr));
        lane.staging_bytes = 0;
        CUDA_TRY(cudaMalloc(&lane.staging, staging_bytes));
        lane.staging_bytes = staging_bytes;
    }
    if (plan_bytes > lane.plan_bytes) {
        cudaFreeHost(std::exchange(lane.host_plan, nullptr));
        cudaFree(std::exchange(lane.device_plan, nullptr));
        lane.plan_bytes = 0;
        CUDA_TRY(cudaMallocHost(&lane.host_plan, 2 * plan_bytes));
        CUDA_TRY(cudaMalloc(&lane.device_plan, 2 * plan_bytes));
        lane.plan_bytes = 2 * plan_bytes;
    }
    return KVF_OK;
}

// The spans lie end to end in staging memory, and the cells come in the order of their spans.
void write_plan(const Lane &lane, const kv_batch &batch, const PlanLayout &layout)
{
    memcpy(lane.host_plan, batch.layers, batch.layer_count * sizeof(kv_layer));
    memcpy(lane.host_plan + layout.slots, batch.slots, batch.slot_count * sizeof(int32_t));
    kv_cell *cells = reinterpret_cast<kv_cell *>(lane.host_plan + layout.cells);
    memcpy(cells, batch.cells, batch.cell_count * sizeof(kv_cell));
    uint32_t span = 0;
    uint64_t span_start = 0;
    for (uint32_t i = 0; i < batch.cell_count && !batch.measures; i++) {
        for (; span < cells[i].span; span++) {
            span_start += batch.spans[span].size_bytes;
        }
        cells[i].offset += span_start - batch.spans[span].offset;
    }
}

kvf_status copy_many(void **targets, void **sources, size_t *sizes, size_t count, bool pinned,
                     cudaStream_t stream)
{
#if CUDART_VERSION >= 13000
    if (pinned && count > 1) {
        cudaMemcpyAttributes attributes = {};
        attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
        attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
        size_t from = 0;
        CUDA_TRY(
            cudaMemcpyBatchAsync(targets, sources, sizes, count, &attributes, &from, 1, stream));
        return KVF_OK;
    }
#endif
    for (size_t i = 0; i < count; i++) {
        CUDA_TRY(cudaMemcpyAsync(targets[i], sources[i], sizes[i], cudaMemcpyDefault, stream));
    }
    return KVF_OK;
}

kvf_status copy_spans(const Lane &lane, const kv_batch &batch, cudaStream_t stream)
{
    void *in_pool[SPANS_PER_CALL];
    void *in_staging[SPANS_PER_CALL];
    size_t sizes[SPANS_PER_CALL];
    bool to_pool = batch.direction == KV_PACK;
    uint8_t *next = lane.staging;
    kvf_status status = KVF_OK;
    for (size_t first = 0; first < batch.span_count && status == KVF_OK; first += SPANS_PER_CALL) {
        size_t count = std::min(SPANS_PER_CALL, batch.span_count - first);
        for (size_t i = 0; i < count; i++) {
            in_pool[i] = batch.pool + batch.spans[first + i].offset;
            sizes[i] = batch.spans[first + i].size_bytes;
            in_staging[i] = std::exchange(next, next + sizes[i]);
        }
        status = copy_many(to_pool ? in_pool : in_staging, to_pool ? in_staging : in_pool, sizes,
                           count, batch.pinned, stream);
    }
    return status;
}

kvf_status launch_kernel(const Lane &lane, const kv_batch &batch, const PlanLayout &layout,
                         cudaStream_t stream)
{
    uint32_t alignment = kv::PIECE_BYTES;
    for (uint32_t i = 0; i < batch.layer_count; i++) {
        alignment = std::min(alignment, batch.layers[i].alignment);
    }
    kv::Launch launch = {
        lane.staging,
        reinterpret_cast<const kv_layer *>(lane.device_plan),
        reinterpret_cast<const kv_cell *>(lane.device_plan + layout.cells),
        reinterpret_cast<const int32_t *>(lane.device_plan + layout.slots),
        reinterpret_cast<uint64_t *>(lane.host_plan + layout.results),
        kv::default_secret(),
    };
    kv::Kernel kernel = kv::choose_kernel(batch.direction, batch.measures, alignment);
    kernel<<<batch.cell_count, kv::BLOCK_THREADS, 0, stream>>>(launch);
    CUDA_TRY(cudaGetLastError());
    return KVF_OK;
}

// An unpack copies and then runs its kernel; a pack does the reverse.
kvf_status enqueue(Direction &direction, const Lane &lane, const kv_batch &batch,
                   const PlanLayout &layout, cudaEvent_t done)
{
    std::lock_guard<std::mutex> guard(direction.queueing);
    bool packing = batch.direction == KV_PACK;
    cudaStream_t first = packing ? direction.kernels : direction.copies;
    cudaStream_t second = packing ? direction.copies : direction.kernels;
    CUDA_TRY(cudaMemcpyAsync(lane.device_plan, lane.host_plan, layout.results,
                             cudaMemcpyHostToDevice, first));
    kvf_status status =
        packing ? launch_kernel(lane, batch, layout, first) : copy_spans(lane, batch, first);
    if (status != KVF_OK) {
        return status;
    }
    if (batch.measures) {
        CUDA_TRY(cudaEventRecord(done, first));
        return KVF_OK;
    }
    CUDA_TRY(cudaEventRecord(lane.handed_over, first));
    CUDA_TRY(cudaStreamWaitEvent(second, lane.handed_over));
    status = packing ? copy_spans(lane, batch, second) : launch_kernel(lane, batch, layout, second);
    CUDA_TRY(cudaEventRecord(done, second));
    return status;
}

kvf_status run(kv_cuda_mover *mover, uint32_t lane_index, const kv_batch *batch)
{
    DeviceScope scope(mover->device);
    CUDA_TRY(scope.error);
    Direction &direction = mover->directions[batch->measures ? MEASURING : batch->direction];
    Lane &lane = direction.lanes[lane_index];
    PlanLayout layout(*batch);
    size_t staging_bytes = 0;
    for (uint32_t i = 0; i < batch->span_count; i++) {
        staging_bytes += batch->spans[i].size_bytes;
    }
    kvf_status status = reserve(lane, staging_bytes, layout.end);
    if (status != KVF_OK) {
        return status;
    }
    write_plan(lane, *batch, layout);
    cudaEvent_t done = batch->awaited ? lane.done_spinning : lane.done;
    status = enqueue(direction, lane, *batch, layout, done);
    if (status != KVF_OK) {
        if (!batch->measures) {
            cudaStreamSynchronize(direction.copies);
        }
        cudaStreamSynchronize(direction.kernels);
        return status;
    }
    CUDA_TRY(cudaEventSynchronize(done));
    memcpy(batch->results, lane.host_plan + layout.results, layout.end - layout.results);
    return KVF_OK;
}

// Loading a kernel at its first launch would wait for whatever the device is running.
kvf_status load_kernels()
{
    for (uint32_t alignment : {1, 4, 16}) {
        for (kv::Kernel kernel : {kv::choose_kernel(KV_PACK, true, alignment),
                                  kv::choose_kernel(KV_PACK, false, alignment),
                                  kv::choose_kernel(KV_UNPACK, false, alignment)}) {
            cudaFuncAttributes attributes;
            CUDA_TRY(cudaFuncGetAttributes(&attributes, kernel));
        }
    }
    return KVF_OK;
}

kvf_status open_direction(Direction &direction, size_t lane_bytes)
{
    int least = 0;
    int greatest = 0;
    CUDA_TRY(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    if (lane_bytes > 0) {
        CUDA_TRY(cudaStreamCreateWithPriority(&direction.copies, cudaStreamNonBlocking, greatest));
    }
    CUDA_TRY(cudaStreamCreateWithPriority(&direction.kernels, cudaStreamNonBlocking, greatest));
    for (Lane &lane : direction.lanes) {
        constexpr unsigned untimed = cudaEventDisableTiming;
        CUDA_TRY(cudaEventCreateWithFlags(&lane.handed_over, untimed));
        CUDA_TRY(cudaEventCreateWithFlags(&lane.done, untimed | cudaEventBlockingSync));
        CUDA_TRY(cudaEventCreateWithFlags(&lane.done_spinning, untimed));
        kvf_status status = reserve(lane, lane_bytes, FIRST_PLAN_BYTES);
        if (status != KVF_OK) {
            return status;
        }
    }
    return KVF_OK;
}

void close_mover(kv_cuda_mover *mover)
{
    DeviceScope scope(mover->device);
    for (Direction &direction : mover->directions) {
        for (Lane &lane : direction.lanes) {
            cudaFree(lane.staging);
            cudaFree(lane.device_plan);
            cudaFreeHost(lane.host_plan);
            for (cudaEvent_t event : {lane.handed_over, lane.done, lane.done_spinning}) {
                if (event) {
                    cudaEventDestroy(event);
                }
            }
        }
        for (cudaStream_t stream : {direction.copies, direction.kernels}) {
            if (stream) {
                cudaStreamDestroy(stream);
            }
        }
    }
    delete mover;
}

kvf_status open_mover(int device, uint64_t lane_bytes, kv_cuda_mover **opened)
{
    DeviceScope scope(device);
    CUDA_TRY(scope.error);
    kv_cuda_mover *mover = new (std::nothrow) kv_cuda_mover{device, {}};
    if (!mover) {
        return kv::report(cudaErrorMemoryAllocation, "new");
    }
    kvf_status status = load_kernels();
    for (size_t i = 0; i <= MEASURING && status == KVF_OK; i++) {
        status = open_direction(mover->directions[i], i == MEASURING ? 0 : lane_bytes);
    }
    if (status != KVF_OK) {
        close_mover(mover);
        return status;
    }
    *opened = mover;
    return KVF_OK;
}

kvf_status fence_create(kv_cuda_mover *mover, void *caller_stream, void **fence)
{
    DeviceScope scope(mover->device);
    CUDA_TRY(scope.error);
    cudaStream_t stream = static_cast<cudaStream_t>(caller_stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    CUDA_TRY(cudaStreamIsCapturing(stream, &capture));
    if (capture != cudaStreamCaptureStatusNone) {
        snprintf(kv::last_error, sizeof kv::last_error, "the stream is capturing a graph");
        return KVF_INVALID;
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
    description->has_kernels = load_kernels() == KVF_OK;
    return KVF_OK;
}

const char *last_error()
{
    return kv::last_error;
}

} // namespace

MODULE_TABLE(kv_cuda) = {
    {KVF_VERSION}, last_error,  count_devices, describe,         locate,     pin, unpin,
    open_mover,    close_mover, fence_create,  fence_has_passed, fence_free, run,
};
