// The tensor-core kernels, and which shapes they serve.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_CATALOGUE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_CATALOGUE_CUH

#include "kernels/model/cuda/attention/decode.cuh"
#include "kernels/model/cuda/attention/latent.cuh"
#include "kernels/model/cuda/attention/prefill.cuh"

namespace model
{

// Sequences differ in length, so decoding wants several rounds of blocks to even them out. Latent
// results are too large beside their entries to be split that often.
constexpr uint32_t DECODE_ROUNDS = 4;

constexpr size_t MOST_SHARED_BYTES = 99 << 10; // that every GPU from Ampere on gives a block

struct AttentionKernel {
    void (*function)(Attention);
    size_t shared_bytes;
    uint32_t tile_queries;
    uint32_t wanted_blocks; // for each multiprocessor
};

struct MatrixKernels {
    dtype type;
    uint32_t head_dim;
    uint32_t latent_dim;
    bool is_fp8;
    AttentionKernel narrow; // for sequences with few queries
    AttentionKernel wide;
    void (*merge)(Attention);
};

template <typename T>
constexpr dtype DTYPE_OF = std::is_same_v<T, __half> ? DTYPE_FLOAT16 : DTYPE_BFLOAT16;

template <typename T, uint32_t DIM, bool IS_FP8> MatrixKernels kernels_for_heads()
{
    static_assert(sizeof(DecodeMemory<T, DIM, IS_FP8>) <= MOST_SHARED_BYTES);
    static_assert(sizeof(PrefillMemory<T, DIM, IS_FP8>) <= MOST_SHARED_BYTES);
    AttentionKernel decode = {attend_decode<T, DIM, IS_FP8>, sizeof(DecodeMemory<T, DIM, IS_FP8>),
                              DECODE_QUERIES, DECODE_RESIDENT_BLOCKS<DIM> * DECODE_ROUNDS};
    AttentionKernel prefill = {attend_prefill<T, DIM, IS_FP8>,
                               sizeof(PrefillMemory<T, DIM, IS_FP8>), PREFILL_QUERIES<DIM>,
                               PREFILL_RESIDENT_BLOCKS};
    return {DTYPE_OF<T>, DIM, 0, IS_FP8, decode, prefill, merge_splits<T>};
}

template <typename T, typename Form> AttentionKernel latent_kernel()
{
    static_assert(sizeof(LatentMemory<Form>) <= MOST_SHARED_BYTES);
    return {attend_latent<T, Form>, sizeof(LatentMemory<Form>), Form::QUERIES,
            Form::RESIDENT_BLOCKS};
}

template <typename T, bool IS_FP8> MatrixKernels kernels_for_latents()
{
    AttentionKernel narrow = latent_kernel<T, LatentForm<IS_FP8, false>>();
    AttentionKernel wide = latent_kernel<T, LatentForm<IS_FP8, true>>();
    return {DTYPE_OF<T>, MAX_KEY_DIM, MAX_LATENT_DIM, IS_FP8, narrow, wide, merge_splits<T>};
}

template <typename... T>
inline const MatrixKernels KERNELS_FOR_TYPES[8 * sizeof...(T)] = {
    kernels_for_heads<T, 64, false>()...,  kernels_for_heads<T, 64, true>()...,
    kernels_for_heads<T, 128, false>()..., kernels_for_heads<T, 128, true>()...,
    kernels_for_heads<T, 256, false>()..., kernels_for_heads<T, 256, true>()...,
    kernels_for_latents<T, false>()...,    kernels_for_latents<T, true>()...,
};

inline const auto &MATRIX_KERNELS = KERNELS_FOR_TYPES<__nv_bfloat16, __half>;

// NULL if there are none.
inline const MatrixKernels *matrix_kernels(dtype type, const attention_shape &shape)
{
    if (shape.block_tokens < MATRIX_SIDE || shape.scale <= 0) {
        return nullptr;
    }
    for (const MatrixKernels &kernels : MATRIX_KERNELS) {
        if (kernels.type == type && kernels.head_dim == shape.head_dim &&
            kernels.latent_dim == shape.latent_dim && kernels.is_fp8 == shape.is_fp8) {
            return &kernels;
        }
    }
    return nullptr;
}

} // namespace model

#endif
