// Adds up what each row's experts gave, in the order of their places.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_COMBINE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_COMBINE_CUH

#include "kernels/model/cuda/experts/route.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

constexpr uint32_t COMBINE_THREADS = 128;

// A thread to a pack of `out`. As the operation's last kernel, it also empties the lists.
template <typename T>
__global__ void combine_experts(const T *results, const float *factors, uint32_t chosen_count,
                                uint32_t width, uint32_t row_blocks, ChoiceLists lists, T *out)
{
    if (blockIdx.x == 0) {
        for (uint32_t i = threadIdx.x; i < MAX_EXPERTS; i += COMBINE_THREADS) {
            lists.lengths[i] = 0;
        }
    }
    size_t row = blockIdx.x / row_blocks;
    uint32_t column = (blockIdx.x % row_blocks * COMBINE_THREADS + threadIdx.x) * PACK;
    if (column >= width) {
        return;
    }
    Floats<PACK> sums = load(out + row * width + column);
    for (uint32_t place = 0; place < chosen_count; place++) {
        size_t choice = row * chosen_count + place;
        add_scaled(sums, load(results + choice * width + column), factors[choice]);
    }
    store(out + row * width + column, sums);
}

} // namespace model

#endif
