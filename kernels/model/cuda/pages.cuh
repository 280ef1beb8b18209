// Where a token's key and value lie in a layer's pages.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_PAGES_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_PAGES_CUH

#include <cstdint>

#include <cuda_runtime.h>

#include "kernels/model/ops.h"

namespace model
{

struct PageLayout {
    uint32_t kv_head_count;
    uint32_t block_shift;

    static PageLayout of(const attention_shape &shape)
    {
        return {shape.kv_head_count, static_cast<uint32_t>(__builtin_ctz(shape.block_tokens))};
    }

    // An entry is a key and then a value. Of `token`, only its place in the block counts.
    __device__ size_t entry(uint32_t block, uint32_t kv_head, uint32_t token) const
    {
        uint32_t place = token & ((1U << block_shift) - 1);
        return ((size_t{block} * kv_head_count + kv_head) << block_shift) + place;
    }
};

} // namespace model

#endif
