// Rotary positions, and the writing of keys and values to their pages.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ROPE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ROPE_CUH

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/fp8.cuh"
#include "kernels/model/cuda/pages.cuh"
#include "kernels/model/cuda/reduce.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

constexpr uint32_t ROPE_THREADS = 256;

static __global__ void find_angles(const batch_row *rows, uint32_t row_count,
                                   const float *frequencies, uint32_t frequency_count, float scale,
                                   float *angles)
{
    uint32_t index = blockIdx.x * ROPE_THREADS + threadIdx.x;
    uint32_t row = index / frequency_count;
    uint32_t column = index % frequency_count;
    if (row >= row_count) {
        return;
    }
    float sine;
    float cosine;
    sincosf(static_cast<float>(rows[row].position) * frequencies[column], &sine, &cosine);
    float *row_angles = angles + size_t{row} * 2 * frequency_count;
    row_angles[column] = scale * cosine;
    row_angles[frequency_count + column] = scale * sine;
}

inline void rope_angles(device *gpu, const batch *step, const float *frequencies,
                        uint32_t frequency_count, float scale, float *angles)
{
    Grid grid = {divide_up(step->row_count * frequency_count, ROPE_THREADS), ROPE_THREADS};
    launch(gpu, "find_angles", find_angles, grid, step->rows, step->row_count, frequencies,
           frequency_count, scale, angles);
}

struct Rope {
    const batch_row *rows;
    const float *angles;
    const void *query_gains;
    const void *key_gains;
    void *qkv;
    uint8_t *pages;
    PageLayout layout;
    uint32_t row_count;
    uint32_t head_count;
    uint32_t head_dim;
    uint32_t team_threads;
    float epsilon;
    float norm_offset;
};

// A thread's share of a head: the same columns of both halves.
template <uint32_t COUNT> struct Halves {
    Floats<COUNT> low;
    Floats<COUNT> high;

    template <typename T> __device__ static Halves at(const T *place, uint32_t half_dim)
    {
        return {load<COUNT>(place), load<COUNT>(place + half_dim)};
    }

    __device__ void norm(const Halves &gains, float offset, float factor)
    {
        low = scaled(product(low, shifted(gains.low, offset)), factor);
        high = scaled(product(high, shifted(gains.high, offset)), factor);
    }

    // The low half of the angles holds cosines, and the high half sines.
    __device__ void rotate(const Halves &angles)
    {
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            float first = low.at[i];
            low.at[i] = first * angles.low.at[i] - high.at[i] * angles.high.at[i];
            high.at[i] = high.at[i] * angles.low.at[i] + first * angles.high.at[i];
        }
    }
};

// `largest` is the largest size in the whole head.
template <typename T, uint32_t COUNT>
__device__ void write_part(const Rope &rope, int32_t slot, uint32_t kv_head, EntryPart part,
                           uint32_t column, const Halves<COUNT> &own, float largest)
{
    uint32_t block = slot >> rope.layout.block_shift;
    uint8_t *entry = rope.pages + rope.layout.entry(block, kv_head, slot);
    uint32_t low = part * rope.head_dim + column;
    uint32_t high = low + rope.head_dim / 2;
    if (!rope.layout.is_fp8) {
        store(reinterpret_cast<T *>(entry) + low, own.low);
        store(reinterpret_cast<T *>(entry) + high, own.high);
        return;
    }
    __nv_bfloat16 scale = __float2bfloat16_ru(fp8_scale(largest));
    store_fp8(entry + low, own.low, __bfloat162float(scale));
    store_fp8(entry + high, own.high, __bfloat162float(scale));
    if (column == 0) {
        uint8_t *scales = rope.pages + rope.layout.scales(block, kv_head, slot);
        reinterpret_cast<__nv_bfloat16 *>(scales)[part] = scale;
    }
}

// A team of lanes to each head of each row.
template <typename T, uint32_t COUNT> __global__ void rotate_heads(const Rope rope)
{
    uint32_t half_dim = rope.head_dim / 2;
    uint32_t first_value_head = rope.head_count + rope.layout.kv_head_count;
    uint32_t row_heads = first_value_head + rope.layout.kv_head_count;
    uint32_t team = (blockIdx.x * ROPE_THREADS + threadIdx.x) / rope.team_threads;
    uint32_t column = (threadIdx.x & (rope.team_threads - 1)) * COUNT;
    uint32_t row = team / row_heads;
    uint32_t head = team % row_heads;
    bool has_work = row < rope.row_count && column < half_dim;

    T *place = static_cast<T *>(rope.qkv) + size_t{team} * rope.head_dim + column;
    Halves<COUNT> own = {};
    Halves<COUNT> angles = {};
    int32_t slot = NO_SLOT;
    if (has_work) {
        own = Halves<COUNT>::at(place, half_dim);
        angles = Halves<COUNT>::at(rope.angles + size_t{row} * rope.head_dim + column, half_dim);
        slot = rope.rows[row].slot;
    }
    float squares = 0;
    if (rope.query_gains || rope.key_gains) {
        squares =
            across_lanes<Sum>(dot(own.low, own.low) + dot(own.high, own.high), rope.team_threads);
    }
    bool is_value = head >= first_value_head;
    if (has_work && !is_value) {
        if (const void *gains = head < rope.head_count ? rope.query_gains : rope.key_gains) {
            own.norm(Halves<COUNT>::at(static_cast<const T *>(gains) + column, half_dim),
                     rope.norm_offset, rsqrtf(squares / rope.head_dim + rope.epsilon));
        }
        own.rotate(angles);
    }
    float largest = 0;
    if (rope.layout.is_fp8) {
        largest = across_lanes<Largest>(fmaxf(largest_size(own.low), largest_size(own.high)),
                                        rope.team_threads);
    }
    if (has_work && head < rope.head_count) {
        store(place, own.low);
        store(place + half_dim, own.high);
    } else if (slot != NO_SLOT) {
        uint32_t kv_head = head - (is_value ? first_value_head : rope.head_count);
        write_part<T>(rope, slot, kv_head, is_value ? VALUES : KEYS, column, own, largest);
    }
}

inline void rope_write(device *gpu, const batch *step, const attention_shape *shape,
                       const float *angles, const weight *query_norm, const weight *key_norm,
                       float epsilon, void *qkv, void *pages)
{
    uint32_t half_dim = shape->head_dim / 2;
    uint32_t thread_values = half_dim % PACK == 0 ? PACK : PACK / 2;
    uint32_t team_threads = 1;
    while (team_threads * thread_values < half_dim) {
        team_threads *= 2;
    }
    Rope rope = {
        step->rows,
        angles,
        query_norm ? query_norm->values : nullptr,
        key_norm ? key_norm->values : nullptr,
        qkv,
        static_cast<uint8_t *>(pages),
        PageLayout::of(*shape, gpu->params.dtype),
        step->row_count,
        shape->head_count,
        shape->head_dim,
        team_threads,
        epsilon,
        gpu->params.norm_offset,
    };
    uint32_t team_count = step->row_count * (shape->head_count + 2 * shape->kv_head_count);
    Grid grid = {divide_up(team_count * team_threads, ROPE_THREADS), ROPE_THREADS};
    with_type(gpu->params.dtype, [&](auto type) {
        using T = decltype(type);
        auto kernel = thread_values == PACK ? rotate_heads<T, PACK> : rotate_heads<T, PACK / 2>;
        launch(gpu, "rotate_heads", kernel, grid, rope);
    });
}

} // namespace model

#endif
