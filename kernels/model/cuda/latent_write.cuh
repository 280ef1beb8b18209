// The writing of latent entries to their pages.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_LATENT_WRITE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_LATENT_WRITE_CUH

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/fp8.cuh"
#include "kernels/model/cuda/pages.cuh"
#include "kernels/model/cuda/reduce.cuh"

namespace model
{

constexpr uint32_t LATENT_WRITE_THREADS = 256;

struct LatentWrite {
    const batch_row *rows;
    const float *angles;
    const void *gains;
    latent_rows of_rows;
    uint8_t *pages;
    PageLayout layout;
    uint32_t head_count;
    uint32_t head_dim;
    float epsilon;
    float norm_offset;
};

// A warp calls this.
template <typename T>
__device__ void norm_latent(const LatentWrite &write, const T *latent, uint8_t *entry)
{
    constexpr uint32_t warp_values = WARP_THREADS * PACK;
    constexpr uint32_t runs = MAX_LATENT_DIM / warp_values;
    constexpr uint32_t group_lanes = FP8_GROUP / PACK;
    uint32_t dim = write.layout.latent_dim;
    Floats<PACK> values[runs] = {};
    float squares = 0;
#pragma unroll
    for (uint32_t run = 0; run < runs; run++) {
        uint32_t column = run * warp_values + lane_index() * PACK;
        if (column < dim) {
            Floats<PACK> own = load(latent + column);
            Floats<PACK> gains = load(static_cast<const T *>(write.gains) + column);
            squares += dot(own, own);
            values[run] = product(own, shifted(gains, write.norm_offset));
        }
    }
    float factor = rsqrtf(across_lanes<Sum>(squares) / dim + write.epsilon);
#pragma unroll
    for (uint32_t run = 0; run < runs; run++) {
        uint32_t column = run * warp_values + lane_index() * PACK;
        Floats<PACK> own = scaled(values[run], factor);
        if (write.layout.is_fp8) {
            float scale = fp8_scale(across_lanes<Largest>(largest_size(own), group_lanes));
            if (column < dim) {
                store_fp8(entry + column, own, scale);
            }
            static_assert(MAX_LATENT_DIM / FP8_GROUP * sizeof(float) == TILE_ALIGNMENT);
            if (column % FP8_GROUP == 0) {
                reinterpret_cast<float *>(entry + dim)[column / FP8_GROUP] =
                    column < dim ? scale : 0;
            }
        } else if (column < dim) {
            store(reinterpret_cast<T *>(entry) + column, own);
        }
    }
}

// The values from `column` on of a RoPE part.
template <typename T>
__device__ Floats<FP8_ROPE_PACK> rotate_neighbours(const T *part, const float *angles,
                                                   uint32_t rope_dim, uint32_t column)
{
    constexpr uint32_t pairs = FP8_ROPE_PACK / 2;
    Floats<FP8_ROPE_PACK> values = load<FP8_ROPE_PACK>(part + column);
    Floats<pairs> cosines = load<pairs>(angles + column / 2);
    Floats<pairs> sines = load<pairs>(angles + (rope_dim + column) / 2);
#pragma unroll
    for (uint32_t i = 0; i < pairs; i++) {
        float first = values.at[2 * i];
        float second = values.at[2 * i + 1];
        values.at[2 * i] = first * cosines.at[i] - second * sines.at[i];
        values.at[2 * i + 1] = second * cosines.at[i] + first * sines.at[i];
    }
    return values;
}

// In its grid x is the row. The first warp of a row writes the entry, and the others the queries.
template <typename T> __global__ void write_latents(const LatentWrite write)
{
    size_t row = blockIdx.x;
    uint32_t latent_dim = write.layout.latent_dim;
    uint32_t rope_dim = write.head_dim - latent_dim;
    const float *angles = write.angles + row * rope_dim;
    uint32_t thread = blockIdx.y * LATENT_WRITE_THREADS + threadIdx.x;
    if (thread >= WARP_THREADS) {
        uint32_t value = (thread - WARP_THREADS) * FP8_ROPE_PACK;
        if (value < write.head_count * rope_dim) {
            size_t head = row * write.head_count + value / rope_dim;
            uint32_t column = value % rope_dim;
            uint32_t plain_dim = write.of_rows.plain_dim;
            const T *query =
                static_cast<const T *>(write.of_rows.queries) + head * (plain_dim + rope_dim);
            T *absorbed = static_cast<T *>(write.of_rows.absorbed) + head * write.head_dim;
            store(absorbed + latent_dim + column,
                  rotate_neighbours(query + plain_dim, angles, rope_dim, column));
        }
        return;
    }
    int32_t slot = write.rows[row].slot;
    if (slot == NO_SLOT) {
        return;
    }
    const T *latent = static_cast<const T *>(write.of_rows.latents) + row * write.head_dim;
    uint8_t *entry = write.pages + write.layout.entry(slot >> write.layout.block_shift, 0, slot);
    norm_latent(write, latent, entry);
    static_assert(MAX_LATENT_ROPE_DIM <= WARP_THREADS * FP8_ROPE_PACK);
    uint32_t column = thread * FP8_ROPE_PACK;
    if (column < rope_dim) {
        auto rotated = rotate_neighbours(latent + latent_dim, angles, rope_dim, column);
        if (write.layout.is_fp8) {
            store(reinterpret_cast<Fp8Rope<T> *>(entry + write.layout.rope_offset) + column,
                  rotated);
        } else {
            store(reinterpret_cast<T *>(entry) + latent_dim + column, rotated);
        }
    }
}

inline void latent_write(device *gpu, const batch *step, const attention_shape *shape,
                         const float *angles, const weight *norm, float epsilon, latent_rows rows,
                         void *pages)
{
    LatentWrite write = {
        step->rows,
        angles,
        norm->values,
        rows,
        static_cast<uint8_t *>(pages),
        PageLayout::of(*shape, gpu->params.dtype),
        shape->head_count,
        shape->head_dim,
        epsilon,
        gpu->params.norm_offset,
    };
    uint32_t rope_values = shape->head_count * (shape->head_dim - shape->latent_dim);
    uint32_t row_threads = WARP_THREADS + rope_values / FP8_ROPE_PACK;
    Grid grid = {dim3(step->row_count, divide_up(row_threads, LATENT_WRITE_THREADS)),
                 LATENT_WRITE_THREADS};
    with_type(gpu->params.dtype, [&](auto type) {
        launch(gpu, "write_latents", write_latents<decltype(type)>, grid, write);
    });
}

} // namespace model

#endif
