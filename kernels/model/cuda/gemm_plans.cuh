// cuBLASLt's descriptors and choice of algorithm for each shape of matrix product.
//
// cuBLASLt reads matrices by columns, so it sees ours transposed, and is asked for
// transpose(out) = weight * transpose(in). Its bias then runs along our rows, as it should.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_GEMM_PLANS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_GEMM_PLANS_CUH

#include <cstring>
#include <map>
#include <memory>

#include <cublasLt.h>

#include "kernels/kv/cuda_calls.cuh"
#include "kernels/model/ops.h"

namespace model
{

inline kvf_status report_cublas(cublasStatus_t error, const char *call)
{
    return kv::refuse(error == CUBLAS_STATUS_ALLOC_FAILED ? KVF_NO_MEMORY : KVF_DEVICE_ERROR,
                      "%s, in %s", cublasLtGetStatusName(error), call);
}

#define CUBLAS_TRY(call)                                                                           \
    do {                                                                                           \
        cublasStatus_t error_ = (call);                                                            \
        if (error_ != CUBLAS_STATUS_SUCCESS) {                                                     \
            return report_cublas(error_, #call);                                                   \
        }                                                                                          \
    } while (0)

// Where an operand's values lie, in values.
struct GemmStrides {
    uint32_t row;
    uint32_t batch;
};

// Without padding, since it is compared by its bytes.
struct GemmShape {
    uint32_t row_count;
    uint32_t in_width;
    uint32_t out_width;
    cudaDataType in_type; // of the weight too
    cudaDataType out_type;
    uint32_t in_alignment_bytes;
    uint32_t out_alignment_bytes;
    cublasLtEpilogue_t epilogue;
    cublasOperation_t weight_operation; // CUBLAS_OP_N for out = in * weight
    uint32_t batch_count;               // of products side by side, each with its own weight
    GemmStrides in_strides;
    GemmStrides weight_strides;
    GemmStrides out_strides;
    uint32_t weight_alignment_bytes;

    bool operator<(const GemmShape &other) const
    {
        return memcmp(this, &other, sizeof other) < 0;
    }
};

struct GemmOperands {
    const void *in;
    const void *weight;
    const void *bias;
    void *out;
    void *workspace;
    size_t workspace_bytes;
};

class GemmPlan
{
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatrixLayout_t weight = nullptr;
    cublasLtMatrixLayout_t in = nullptr;
    cublasLtMatrixLayout_t out = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulHeuristicResult_t choice = {};

    template <typename Value> kvf_status set(cublasLtMatmulDescAttributes_t name, Value value)
    {
        CUBLAS_TRY(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof value));
        return KVF_OK;
    }

    template <typename Value>
    kvf_status prefer(cublasLtMatmulPreferenceAttributes_t name, Value value)
    {
        CUBLAS_TRY(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value));
        return KVF_OK;
    }

    static kvf_status lay_out(cublasLtMatrixLayout_t &layout, cudaDataType type, uint32_t row_count,
                              uint32_t width, GemmStrides strides, int32_t batch_count)
    {
        int64_t batch_stride = strides.batch;
        CUBLAS_TRY(cublasLtMatrixLayoutCreate(&layout, type, width, row_count, strides.row));
        CUBLAS_TRY(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                                    &batch_count, sizeof batch_count));
        CUBLAS_TRY(cublasLtMatrixLayoutSetAttribute(layout,
                                                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                    &batch_stride, sizeof batch_stride));
        return KVF_OK;
    }

    // CUBLAS_COMPUTE_32F rules out TF32.
    kvf_status describe(const GemmShape &shape, const void *bias)
    {
        CUBLAS_TRY(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        STATUS_TRY(set(CUBLASLT_MATMUL_DESC_TRANSA, shape.weight_operation));
        STATUS_TRY(set(CUBLASLT_MATMUL_DESC_EPILOGUE, shape.epilogue));
        STATUS_TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias));
        bool transposes = shape.weight_operation == CUBLAS_OP_T;
        STATUS_TRY(lay_out(weight, shape.in_type, transposes ? shape.out_width : shape.in_width,
                           transposes ? shape.in_width : shape.out_width, shape.weight_strides,
                           shape.batch_count));
        STATUS_TRY(lay_out(in, shape.in_type, shape.row_count, shape.in_width, shape.in_strides,
                           shape.batch_count));
        return lay_out(out, shape.out_type, shape.row_count, shape.out_width, shape.out_strides,
                       shape.batch_count);
    }

    // A sum that is split among blocks must be put together in float32 too.
    kvf_status restrict_choice(const GemmShape &shape, uint64_t workspace_bytes)
    {
        CUBLAS_TRY(cublasLtMatmulPreferenceCreate(&preference));
        STATUS_TRY(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
        STATUS_TRY(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                          uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
        STATUS_TRY(
            prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.weight_alignment_bytes));
        STATUS_TRY(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.in_alignment_bytes));
        STATUS_TRY(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.out_alignment_bytes));
        return prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.out_alignment_bytes);
    }

  public:
    explicit GemmPlan(cublasLtHandle_t handle) : handle(handle)
    {
    }

    ~GemmPlan()
    {
        if (preference) {
            cublasLtMatmulPreferenceDestroy(preference);
        }
        for (cublasLtMatrixLayout_t layout : {weight, in, out}) {
            if (layout) {
                cublasLtMatrixLayoutDestroy(layout);
            }
        }
        if (operation) {
            cublasLtMatmulDescDestroy(operation);
        }
    }

    GemmPlan(const GemmPlan &) = delete;
    GemmPlan &operator=(const GemmPlan &) = delete;

    kvf_status choose(const GemmShape &shape, const GemmOperands &operands)
    {
        STATUS_TRY(describe(shape, operands.bias));
        STATUS_TRY(restrict_choice(shape, operands.workspace_bytes));
        int found = 0;
        cublasStatus_t error = cublasLtMatmulAlgoGetHeuristic(handle, operation, weight, in, out,
                                                              out, preference, 1, &choice, &found);
        if (error == CUBLAS_STATUS_SUCCESS && found > 0) {
            return KVF_OK;
        }
        char call[128];
        snprintf(call, sizeof call, "cuBLASLt's search for a product of %u x %u by %u x %u",
                 shape.row_count, shape.in_width, shape.in_width, shape.out_width);
        return report_cublas(error == CUBLAS_STATUS_SUCCESS ? CUBLAS_STATUS_NOT_SUPPORTED : error,
                             call);
    }

    kvf_status run(const GemmOperands &operands, cudaStream_t stream)
    {
        const float one = 1;
        const float zero = 0;
        STATUS_TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias));
        CUBLAS_TRY(cublasLtMatmul(handle, operation, &one, operands.weight, weight, operands.in, in,
                                  &zero, operands.out, out, operands.out, out, &choice.algo,
                                  operands.workspace, operands.workspace_bytes, stream));
        return KVF_OK;
    }
};

class GemmPlans
{
    static constexpr size_t MAX_PLANS = 4096; // every count of rows is another shape

    cublasLtHandle_t handle = nullptr;
    std::map<GemmShape, std::shared_ptr<GemmPlan>> plans;

  public:
    kvf_status open()
    {
        CUBLAS_TRY(cublasLtCreate(&handle));
        return KVF_OK;
    }

    void close()
    {
        plans.clear();
        if (handle) {
            cublasLtDestroy(handle);
        }
    }

    kvf_status find(const GemmShape &shape, const GemmOperands &operands,
                    std::shared_ptr<GemmPlan> &plan)
    {
        if (auto known = plans.find(shape); known != plans.end()) {
            plan = known->second;
            return KVF_OK;
        }
        plan = std::make_shared<GemmPlan>(handle);
        STATUS_TRY(plan->choose(shape, operands));
        if (plans.size() == MAX_PLANS) {
            plans.clear();
        }
        plans.emplace(shape, plan);
        return KVF_OK;
    }
};

} // namespace model

#endif
