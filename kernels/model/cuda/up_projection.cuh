// The products around latent attention. Each is one batch for cuBLASLt, of a product for each head.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_UP_PROJECTION_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_UP_PROJECTION_CUH

#include "kernels/model/cuda/linear.cuh"

namespace model
{

// Of each head's `dim` values, the product has the first `width`.
struct HeadPart {
    uint32_t width;
    uint32_t dim;
};

// `matrix` is the first head's.
inline void multiply_heads(device *gpu, up_projection up, const void *matrix,
                           cublasOperation_t operation, uint32_t row_count, const void *in,
                           HeadPart in_part, void *out, HeadPart out_part)
{
    dtype type = gpu->params.dtype;
    uint32_t latent_dim = up.weight->column_count;
    GemmShape shape = {
        .row_count = row_count,
        .in_width = in_part.width,
        .out_width = out_part.width,
        .in_type = cuda_type(type),
        .out_type = cuda_type(type),
        .in_alignment_bytes = row_alignment_bytes(in, in_part.dim, type),
        .out_alignment_bytes = row_alignment_bytes(out, out_part.dim, type),
        .epilogue = CUBLASLT_EPILOGUE_DEFAULT,
        .weight_operation = operation,
        .batch_count = up.head_count,
        .in_strides = {up.head_count * in_part.dim, in_part.dim},
        .weight_strides = {latent_dim, up.weight->row_count / up.head_count * latent_dim},
        .out_strides = {up.head_count * out_part.dim, out_part.dim},
        .weight_alignment_bytes = row_alignment_bytes(matrix, latent_dim, type),
    };
    run_gemm(gpu, shape, in, matrix, nullptr, out);
}

inline void absorb_queries(device *gpu, up_projection up, const void *queries, uint32_t row_count,
                           void *absorbed)
{
    uint32_t latent_dim = up.weight->column_count;
    multiply_heads(gpu, up, up.weight->values, CUBLAS_OP_N, row_count, queries,
                   {up.plain_dim, up.plain_dim + up.rope_dim}, absorbed,
                   {latent_dim, latent_dim + up.rope_dim});
}

inline void expand_values(device *gpu, up_projection up, const void *latents, uint32_t row_count,
                          void *out)
{
    uint32_t latent_dim = up.weight->column_count;
    uint32_t out_dim = up.weight->row_count / up.head_count - up.plain_dim;
    size_t key_bytes = up.plain_dim * latent_dim * dtype_bytes(gpu->params.dtype);
    multiply_heads(gpu, up, static_cast<const uint8_t *>(up.weight->values) + key_bytes,
                   CUBLAS_OP_T, row_count, latents, {latent_dim, latent_dim}, out,
                   {out_dim, out_dim});
}

} // namespace model

#endif
