// Puts weights on the device, in its dtype.
//
// A checkpoint is pageable memory that may not have been read yet. Several threads copy a run of
// it into one pinned buffer while the other buffer crosses the bus, and the device converts.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_WEIGHTS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_WEIGHTS_CUH

#include <algorithm>
#include <cstring>
#include <future>

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/values.cuh"
#include "kernels/model/noise.h"

namespace model
{

constexpr size_t STAGING_BYTES = WORKSPACE_BYTES; // a run is converted from the workspace
constexpr uint32_t MAX_COPY_THREADS = 8;
constexpr uint32_t LEAST_THREAD_BYTES = 1 << 20;
constexpr uint32_t FILL_THREADS = 256;

inline Grid thread_for_each(size_t count)
{
    return {static_cast<uint32_t>(divide_up(count, FILL_THREADS)), FILL_THREADS};
}

template <typename From, typename To>
__global__ void convert_values(const From *from, size_t count, To *to)
{
    size_t index = size_t{blockIdx.x} * FILL_THREADS + threadIdx.x;
    if (index < count) {
        to[index] = static_cast<To>(static_cast<float>(from[index]));
    }
}

// The product is rounded before the sum, as on the CPU.
template <typename T> __global__ void seed_values(const weight_part part, size_t count, T *to)
{
    size_t index = size_t{blockIdx.x} * FILL_THREADS + threadIdx.x;
    if (index < count) {
        size_t number = part.first_value + index / part.column_count * part.row_stride +
                        index % part.column_count;
        float noise = 2 * noise_uniform(part.seed, number) - 1;
        to[index] = static_cast<T>(part.mean + __fmul_rn(part.spread, noise));
    }
}

// Copies a part's values from `first` up to `end`, leaving out the gaps between its rows.
inline void copy_values(const weight_part &part, size_t first, size_t end, uint8_t *to)
{
    size_t value_bytes = dtype_bytes(part.dtype);
    const uint8_t *values = static_cast<const uint8_t *>(part.host_values);
    bool dense = part.row_stride == part.column_count;
    while (first < end) {
        size_t column = first % part.column_count;
        size_t count = dense ? end - first : std::min(end - first, part.column_count - column);
        size_t place = part.first_value + first / part.column_count * part.row_stride + column;
        memcpy(to, values + place * value_bytes, count * value_bytes);
        to += count * value_bytes;
        first += count;
    }
}

// A share for which no thread can be started is copied by this one, when it waits.
inline void copy_in_parallel(const weight_part &part, size_t first, size_t count, uint8_t *to)
{
    size_t value_bytes = dtype_bytes(part.dtype);
    size_t share = std::max(divide_up(count, MAX_COPY_THREADS), LEAST_THREAD_BYTES / value_bytes);
    std::vector<std::future<void>> helpers;
    for (size_t done = share; done < count; done += share) {
        helpers.push_back(std::async([=] {
            copy_values(part, first + done, first + std::min(done + share, count),
                        to + done * value_bytes);
        }));
    }
    copy_values(part, first, first + std::min(share, count), to);
    for (std::future<void> &helper : helpers) {
        helper.wait();
    }
}

inline kvf_status upload_run(device *gpu, const weight_part &part, size_t first, size_t count,
                             void *to)
{
    Staging &staging = gpu->stagings[gpu->staging_turn];
    gpu->staging_turn = 1 - gpu->staging_turn;
    if (!staging.host_bytes) {
        STATUS_TRY(allocate_host(gpu, STAGING_BYTES, &staging.host_bytes));
    }
    STATUS_TRY(await_event(staging.emptied));
    copy_in_parallel(part, first, count, staging.host_bytes);
    bool converts = part.dtype != gpu->params.dtype;
    transfer<cudaMemcpyHostToDevice>(gpu, converts ? gpu->workspace : to, staging.host_bytes,
                                     count * dtype_bytes(part.dtype));
    STATUS_TRY(record_event(gpu, staging.emptied));
    if (converts) {
        with_type(part.dtype, [&](auto from_type) {
            with_type(gpu->params.dtype, [&](auto to_type) {
                launch(gpu, "convert_values",
                       convert_values<decltype(from_type), decltype(to_type)>,
                       thread_for_each(count), gpu->workspace, count, to);
            });
        });
    }
    return kept_failure(gpu);
}

inline kvf_status fill_part(device *gpu, const weight_part &part, uint8_t *to)
{
    size_t count = size_t{part.row_count} * part.column_count;
    if (!part.host_values) {
        with_type(gpu->params.dtype, [&](auto type) {
            launch(gpu, "seed_values", seed_values<decltype(type)>, thread_for_each(count), part,
                   count, static_cast<void *>(to));
        });
        return kept_failure(gpu);
    }
    size_t run = STAGING_BYTES / dtype_bytes(part.dtype);
    for (size_t first = 0; first < count; first += run) {
        STATUS_TRY(upload_run(gpu, part, first, std::min(run, count - first),
                              to + first * dtype_bytes(gpu->params.dtype)));
    }
    return KVF_OK;
}

inline kvf_status weight_create(device *gpu, const weight_part *parts, uint32_t part_count,
                                const weight **created)
{
    if (part_count == 0 || part_count > MAX_WEIGHT_PARTS) {
        return kv::refuse(KVF_INVALID, "a weight has no parts, or more than MAX_WEIGHT_PARTS");
    }
    if (gpu->recording) {
        return kv::refuse(KVF_INVALID, "a weight cannot be made while a graph is being recorded");
    }
    weight whole = {nullptr, 0, parts[0].column_count};
    for (uint32_t i = 0; i < part_count; i++) {
        if (parts[i].column_count != whole.column_count) {
            return kv::refuse(KVF_INVALID,
                              "the parts of a weight differ in their count of columns");
        }
        whole.row_count += parts[i].row_count;
    }
    size_t row_bytes = whole.column_count * dtype_bytes(gpu->params.dtype);
    STATUS_TRY(allocate(gpu, whole.row_count * row_bytes, &whole.values));
    uint8_t *next = static_cast<uint8_t *>(whole.values);
    for (uint32_t i = 0; i < part_count; i++) {
        STATUS_TRY(fill_part(gpu, parts[i], next));
        next += parts[i].row_count * row_bytes;
    }
    *created = &gpu->weights.emplace_back(whole);
    return KVF_OK;
}

} // namespace model

#endif
