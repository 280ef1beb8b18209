// Drives the kernels and the copy engines: pages <-> staging memory <-> the pinned pool.
#ifndef KVFERRY_KERNELS_KV_CUDA_MOVER_CUH
#define KVFERRY_KERNELS_KV_CUDA_MOVER_CUH

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "kernels/kv/cuda_calls.cuh"
#include "kernels/kv/cuda_kernel.cuh"
#include "kernels/kv/cuda_module.h"

namespace kv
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

} // namespace kv

struct kv_cuda_mover {
    int device;
    kv::Direction directions[KV_DIRECTIONS + 1];
};

namespace kv
{

// Growing synchronises the device, but only a cell or a plan of unusual size needs it.
inline kvf_status reserve(Lane &lane, size_t staging_bytes, size_t plan_bytes)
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
inline void write_plan(const Lane &lane, const kv_batch &batch, const PlanLayout &layout)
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

inline kvf_status copy_many(void **targets, void **sources, size_t *sizes, size_t count,
                            bool pinned, cudaStream_t stream)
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

inline kvf_status copy_spans(const Lane &lane, const kv_batch &batch, cudaStream_t stream)
{
    void *in_pool[SPANS_PER_CALL];
    void *in_staging[SPANS_PER_CALL];
    size_t sizes[SPANS_PER_CALL];
    bool to_pool = batch.direction == KV_PACK;
    uint8_t *next = lane.staging;
    for (size_t first = 0; first < batch.span_count; first += SPANS_PER_CALL) {
        size_t count = std::min(SPANS_PER_CALL, batch.span_count - first);
        for (size_t i = 0; i < count; i++) {
            in_pool[i] = batch.pool + batch.spans[first + i].offset;
            sizes[i] = batch.spans[first + i].size_bytes;
            in_staging[i] = std::exchange(next, next + sizes[i]);
        }
        STATUS_TRY(copy_many(to_pool ? in_pool : in_staging, to_pool ? in_staging : in_pool, sizes,
                             count, batch.pinned, stream));
    }
    return KVF_OK;
}

inline kvf_status launch_kernel(const Lane &lane, const kv_batch &batch, const PlanLayout &layout,
                                cudaStream_t stream)
{
    uint32_t alignment = PIECE_BYTES;
    for (uint32_t i = 0; i < batch.layer_count; i++) {
        alignment = std::min(alignment, batch.layers[i].alignment);
    }
    Launch launch = {
        lane.staging,
        reinterpret_cast<const kv_layer *>(lane.device_plan),
        reinterpret_cast<const kv_cell *>(lane.device_plan + layout.cells),
        reinterpret_cast<const int32_t *>(lane.device_plan + layout.slots),
        reinterpret_cast<uint64_t *>(lane.host_plan + layout.results),
        default_secret(),
    };
    Kernel kernel = choose_kernel(batch.direction, batch.measures, alignment);
    kernel<<<batch.cell_count, BLOCK_THREADS, 0, stream>>>(launch);
    CUDA_TRY(cudaGetLastError());
    return KVF_OK;
}

// An unpack copies and then runs its kernel; a pack does the reverse.
inline kvf_status enqueue(Direction &direction, const Lane &lane, const kv_batch &batch,
                          const PlanLayout &layout, cudaEvent_t done)
{
    std::lock_guard<std::mutex> guard(direction.queueing);
    bool packing = batch.direction == KV_PACK;
    cudaStream_t first = packing ? direction.kernels : direction.copies;
    cudaStream_t second = packing ? direction.copies : direction.kernels;
    CUDA_TRY(cudaMemcpyAsync(lane.device_plan, lane.host_plan, layout.results,
                             cudaMemcpyHostToDevice, first));
    STATUS_TRY(packing ? launch_kernel(lane, batch, layout, first)
                       : copy_spans(lane, batch, first));
    if (batch.measures) {
        CUDA_TRY(cudaEventRecord(done, first));
        return KVF_OK;
    }
    CUDA_TRY(cudaEventRecord(lane.handed_over, first));
    CUDA_TRY(cudaStreamWaitEvent(second, lane.handed_over));
    kvf_status status =
        packing ? copy_spans(lane, batch, second) : launch_kernel(lane, batch, layout, second);
    CUDA_TRY(cudaEventRecord(done, second));
    return status;
}

inline kvf_status run(kv_cuda_mover *mover, uint32_t lane_index, const kv_batch *batch)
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
    STATUS_TRY(reserve(lane, staging_bytes, layout.end));
    write_plan(lane, *batch, layout);
    cudaEvent_t done = batch->awaited ? lane.done_spinning : lane.done;
    kvf_status status = enqueue(direction, lane, *batch, layout, done);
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
inline kvf_status load_kernels()
{
    for (uint32_t alignment : {1, 4, 16}) {
        for (Kernel kernel :
             {choose_kernel(KV_PACK, true, alignment), choose_kernel(KV_PACK, false, alignment),
              choose_kernel(KV_UNPACK, false, alignment)}) {
            cudaFuncAttributes attributes;
            CUDA_TRY(cudaFuncGetAttributes(&attributes, kernel));
        }
    }
    return KVF_OK;
}

inline kvf_status open_direction(Direction &direction, size_t lane_bytes)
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
        STATUS_TRY(reserve(lane, lane_bytes, FIRST_PLAN_BYTES));
    }
    return KVF_OK;
}

inline void close_mover(kv_cuda_mover *mover)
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

inline kvf_status open_mover(int device, uint64_t lane_bytes, kv_cuda_mover **opened)
{
    DeviceScope scope(device);
    CUDA_TRY(scope.error);
    kv_cuda_mover *mover = new (std::nothrow) kv_cuda_mover{device, {}};
    if (!mover) {
        return report(cudaErrorMemoryAllocation, "new");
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

} // namespace kv

#endif
