// One product for all experts at once, and how blocks share it out.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_PRODUCT_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_PRODUCT_CUH

#include <algorithm>

#include "kernels/model/cuda/experts/route.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

// out[choice] = in[choice / choices_per_row] * transpose(the matrix of the choice's expert)
//
// A *column* is one of the sums. In a gated product columns 2 * i and 2 * i + 1 are the gate and
// the up of output i, so that one thread has both.
struct ExpertProduct {
    ChoiceLists lists;
    const void *const *matrices; // [expert][column_count][depth]
    const void *in;
    void *out;
    uint32_t choices_per_row;
    uint32_t depth;
    uint32_t column_count;
    bool is_gated;

    // Columns past the end repeat the last.
    __device__ uint32_t matrix_row(uint32_t column) const
    {
        column = min(column, column_count - 1);
        return is_gated ? column / 2 + column % 2 * (column_count / 2) : column;
    }
};

__device__ inline float gated(float gate, float up)
{
    return __fdividef(gate, 1 + expf(-gate)) * up;
}

// A block's work: a run of one expert's list, by a run of columns.
struct ExpertTile {
    const void *matrix;
    const uint32_t *choices;
    uint32_t choice_count; // 0 for a block that is left over
    uint32_t first_column;
};

// However the choices fall, they make no more runs than this.
inline uint32_t most_runs(uint32_t choice_count, uint32_t expert_count, uint32_t run_length)
{
    return std::min(choice_count, (choice_count + expert_count * (run_length - 1)) / run_length);
}

// Whole warps call this. Tiles are in the order of experts, then runs, then columns, so that blocks
// which need the same weights or the same rows are at work together and meet in the cache.
template <uint32_t ROWS, uint32_t COLUMNS>
__device__ ExpertTile find_tile(const ExpertProduct &product)
{
    constexpr uint32_t LANE_EXPERTS = MAX_EXPERTS / WARP_THREADS;
    struct alignas(16) Lengths {
        uint32_t at[LANE_EXPERTS];
    };
    Lengths lengths = reinterpret_cast<const Lengths *>(product.lists.lengths)[lane_index()];
    uint32_t own_runs = 0;
#pragma unroll
    for (uint32_t length : lengths.at) {
        own_runs += divide_up(length, ROWS);
    }
    uint32_t runs_so_far = own_runs;
#pragma unroll
    for (uint32_t distance = 1; distance < WARP_THREADS; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, runs_so_far, distance);
        runs_so_far += lane_index() >= distance ? earlier : 0;
    }
    uint32_t column_tiles = divide_up(product.column_count, COLUMNS);
    uint32_t run = blockIdx.x / column_tiles - (runs_so_far - own_runs); // may wrap round
    uint32_t expert = 0;
    uint32_t first = 0;
    uint32_t count = 0;
#pragma unroll
    for (uint32_t i = 0; i < LANE_EXPERTS; i++) {
        uint32_t runs = divide_up(lengths.at[i], ROWS);
        if (run < runs) {
            expert = lane_index() * LANE_EXPERTS + i;
            first = run * ROWS;
            count = min(lengths.at[i] - first, ROWS);
        }
        run -= runs;
    }
    uint32_t finders = __ballot_sync(ALL_LANES, count > 0);
    if (finders == 0) {
        return {};
    }
    int finder = __ffs(finders) - 1;
    expert = __shfl_sync(ALL_LANES, expert, finder);
    first = __shfl_sync(ALL_LANES, first, finder);
    return {product.matrices[expert],
            product.lists.choices + expert * product.lists.capacity + first,
            __shfl_sync(ALL_LANES, count, finder), blockIdx.x % column_tiles * COLUMNS};
}

} // namespace model

#endif
