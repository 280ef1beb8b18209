// The router's logits. For a few rows the product is so small that only its latency counts.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_ROUTER_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_ROUTER_CUH

#include "kernels/model/cuda/linear.cuh"

namespace model
{

constexpr uint32_t MOST_DIRECT_LOGITS = 1024;

// A block to a logit.
template <typename T>
__global__ void dot_with_router(const T *in, const T *router, uint32_t width, float *logits)
{
    __shared__ BlockReduction<float> reduction;
    const T *weights = router + size_t{blockIdx.x} * width;
    const T *row = in + size_t{blockIdx.y} * width;
    float sum = 0;
    for (uint32_t i = threadIdx.x * PACK; i < width; i += ROW_THREADS * PACK) {
        sum += dot(load(row + i), load(weights + i));
    }
    sum = reduction.reduce(Sum(), sum, 0);
    if (threadIdx.x == 0) {
        logits[blockIdx.y * gridDim.x + blockIdx.x] = sum;
    }
}

inline void find_router_logits(device *gpu, const void *in, const weight &router,
                               uint32_t row_count, float *logits)
{
    if (row_count * router.row_count > MOST_DIRECT_LOGITS) {
        multiply(gpu, in, router, nullptr, row_count, DTYPE_FLOAT32, logits);
        return;
    }
    with_type(gpu->params.dtype, [&](auto type) {
        launch(gpu, "dot_with_router", dot_with_router<decltype(type)>,
               {dim3(router.row_count, row_count), ROW_THREADS}, in, router.values,
               router.column_count, logits);
    });
}

} // namespace model

#endif
