// Where a token's entry lies in a layer's pages, in bytes.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_PAGES_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_PAGES_CUH

#include <cstdint>

#include <cuda_runtime.h>

#include "kernels/model/ops.h"

namespace model
{

enum EntryPart {
    KEYS,
    VALUES,
};

// Of a `token`, only its place in the block counts.
struct PageLayout {
    uint32_t kv_head_count;
    uint32_t block_shift;
    uint32_t tile_bytes;
    uint32_t entry_bytes;
    uint32_t latent_dim;
    uint32_t rope_offset; // in a latent fp8 entry
    bool is_fp8;

    static PageLayout of(const attention_shape &shape, dtype type)
    {
        return {
            shape.kv_head_count,
            static_cast<uint32_t>(__builtin_ctz(shape.block_tokens)),
            ::tile_bytes(&shape, type),
            entry_stride_bytes(&shape, type),
            shape.latent_dim,
            fp8_rope_offset(shape.latent_dim),
            shape.is_fp8,
        };
    }

    __device__ size_t tile_number(uint32_t block, uint32_t kv_head) const
    {
        return size_t{block} * kv_head_count + kv_head;
    }

    __device__ uint32_t place(uint32_t token) const
    {
        return token & ((1U << block_shift) - 1);
    }

    __device__ size_t entry(uint32_t block, uint32_t kv_head, uint32_t token) const
    {
        return tile_number(block, kv_head) * tile_bytes + place(token) * entry_bytes;
    }

    // The same with fewer registers, for tiles that hold nothing but entries of this size.
    template <uint32_t ENTRY_BYTES>
    __device__ size_t dense_entry(uint32_t block, uint32_t kv_head, uint32_t token) const
    {
        return ((tile_number(block, kv_head) << block_shift) + place(token)) * ENTRY_BYTES;
    }

    // Of a plain fp8 entry: a bfloat16 for each EntryPart.
    __device__ size_t scales(uint32_t block, uint32_t kv_head, uint32_t token) const
    {
        return tile_number(block, kv_head) * tile_bytes + (entry_bytes << block_shift) +
               place(token) * FP8_SCALES_BYTES;
    }
};

} // namespace model

#endif
