// Products of rows with a weight.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_LINEAR_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_LINEAR_CUH

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/rows.cuh"

namespace model
{

inline cudaDataType cuda_type(dtype type)
{
    if (type == DTYPE_FLOAT32) {
        return CUDA_R_32F;
    }
    return type == DTYPE_BFLOAT16 ? CUDA_R_16BF : CUDA_R_16F;
}

// What every row is aligned to, as far as cuBLASLt cares.
inline uint32_t row_alignment_bytes(const void *rows, uint32_t width, dtype type)
{
    constexpr uintptr_t most = 256;
    uintptr_t bits = reinterpret_cast<uintptr_t>(rows) | width * dtype_bytes(type) | most;
    return static_cast<uint32_t>(bits & (0 - bits));
}

inline void run_gemm(device *gpu, const GemmShape &shape, const void *in, const void *matrix,
                     const void *bias, void *out)
{
    if (shape.row_count == 0 || !keep_failure(gpu, enter())) {
        return;
    }
    GemmOperands operands = {in, matrix, bias, out, gpu->workspace, WORKSPACE_BYTES};
    std::shared_ptr<GemmPlan> plan;
    if (keep_failure(gpu, gpu->gemm_plans.find(shape, operands, plan))) {
        enqueue(gpu, [=] { return plan->run(operands, gpu->stream); });
    }
}

inline void multiply(device *gpu, const void *in, const weight &matrix, const void *bias,
                     uint32_t row_count, dtype out_type, void *out)
{
    GemmShape shape = {
        .row_count = row_count,
        .in_width = matrix.column_count,
        .out_width = matrix.row_count,
        .in_type = cuda_type(gpu->params.dtype),
        .out_type = cuda_type(out_type),
        .in_alignment_bytes = row_alignment_bytes(in, matrix.column_count, gpu->params.dtype),
        .out_alignment_bytes = row_alignment_bytes(out, matrix.row_count, out_type),
        .epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT,
        .weight_operation = CUBLAS_OP_T,
        .batch_count = 1,
        .in_strides = {matrix.column_count, 0},
        .weight_strides = {matrix.column_count, 0},
        .out_strides = {matrix.row_count, 0},
        .weight_alignment_bytes =
            row_alignment_bytes(matrix.values, matrix.column_count, gpu->params.dtype),
    };
    run_gemm(gpu, shape, in, matrix.values, bias, out);
}

inline void linear(device *gpu, const void *in, const weight *matrix, const weight *bias,
                   uint32_t row_count, void *out)
{
    multiply(gpu, in, *matrix, bias ? bias->values : nullptr, row_count, gpu->params.dtype, out);
}

inline void logits(device *gpu, const void *in, const uint32_t *rows, uint32_t count,
                   const weight *matrix, float *out)
{
    if (count > gpu->params.max_draws || matrix->column_count > gpu->params.max_width) {
        keep_failure(gpu,
                     kv::refuse(KVF_INVALID, "logits were asked for past max_draws or max_width"));
        return;
    }
    gather(gpu, rows, count, in, matrix->column_count, gpu->drawn_rows);
    multiply(gpu, gpu->drawn_rows, *matrix, nullptr, count, DTYPE_FLOAT32, out);
}

// cuBLASLt sets itself up in its first product, which therefore must not be one in a capture.
inline kvf_status open_linear(device *gpu)
{
    constexpr uint32_t side = 64;
    constexpr size_t matrix_bytes = side * side * sizeof(float);
    size_t row_bytes = gpu->params.max_width * dtype_bytes(gpu->params.dtype);
    STATUS_TRY(allocate(gpu, gpu->params.max_draws * row_bytes, &gpu->drawn_rows));
    STATUS_TRY(gpu->gemm_plans.open());
    uint8_t *memory = nullptr;
    STATUS_TRY(allocate(gpu, 2 * matrix_bytes, &memory));
    CUDA_TRY(cudaMemsetAsync(memory, 0, matrix_bytes, gpu->stream));
    weight zeros = {memory, side, side};
    linear(gpu, memory, &zeros, nullptr, side, memory + matrix_bytes);
    return kept_failure(gpu);
}

} // namespace model

#endif
