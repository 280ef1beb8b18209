// The experts' product without matrix instructions, for float32 and for older GPUs.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_PLAIN_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_PLAIN_CUH

#include "kernels/model/cuda/experts/product.cuh"

namespace model
{

// A warp has two columns, and its lanes share out the depth.
struct PlainExpertTiling {
    static constexpr uint32_t ROWS = 8;
    static constexpr uint32_t COLUMNS = WIDTH_MULTIPLE;
    static constexpr uint32_t THREADS = COLUMNS / 2 * WARP_THREADS;
    static constexpr uint32_t SHARED_BYTES = 0;
};

template <typename T> __global__ void multiply_experts_plainly(const ExpertProduct product)
{
    constexpr uint32_t ROWS = PlainExpertTiling::ROWS;
    ExpertTile tile = find_tile<ROWS, PlainExpertTiling::COLUMNS>(product);
    if (tile.choice_count == 0) {
        return;
    }
    uint32_t column = tile.first_column + 2 * warp_index();
    size_t depth = product.depth;
    const T *matrix = static_cast<const T *>(tile.matrix);
    const T *rows[ROWS];
#pragma unroll
    for (uint32_t i = 0; i < ROWS; i++) {
        uint32_t choice = tile.choices[min(i, tile.choice_count - 1)];
        rows[i] = static_cast<const T *>(product.in) + choice / product.choices_per_row * depth;
    }
    float sums[ROWS][2] = {};
    for (uint32_t done = lane_index() * PACK; done < depth; done += WARP_THREADS * PACK) {
        Floats<PACK> even = load(matrix + product.matrix_row(column) * depth + done);
        Floats<PACK> odd = load(matrix + product.matrix_row(column + 1) * depth + done);
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i++) {
            if (i < tile.choice_count) {
                Floats<PACK> values = load(rows[i] + done);
                sums[i][0] += dot(values, even);
                sums[i][1] += dot(values, odd);
            }
        }
    }
    Floats<2> pair = {}; // of the row that has this lane's index
#pragma unroll
    for (uint32_t i = 0; i < ROWS; i++) {
        Floats<2> totals = {{across_lanes<Sum>(sums[i][0]), across_lanes<Sum>(sums[i][1])}};
        pair = i == lane_index() ? totals : pair;
    }
    if (lane_index() < tile.choice_count) {
        size_t place = size_t{tile.choices[lane_index()]} * product.column_count + column;
        T *out = static_cast<T *>(product.out);
        if (product.is_gated) {
            out[place / 2] = static_cast<T>(gated(pair.at[0], pair.at[1]));
        } else {
            store(out + place, pair);
        }
    }
}

} // namespace model

#endif
