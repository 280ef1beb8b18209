#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_EXPERTS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_EXPERTS_CUH

#include "kernels/model/cuda/device.cuh"

namespace model
{

inline kvf_status open_experts(device *)
{
    return KVF_OK;
}

inline kvf_status experts_create(device *, const expert_weights *, const experts **)
{
    return refuse(KVF_UNSUPPORTED, "this operation has no CUDA kernel");
}

inline void add_experts(device *gpu, const experts *, const void *, uint32_t, void *)
{
    keep_failure(gpu, refuse(KVF_UNSUPPORTED, "this operation has no CUDA kernel"));
}

} // namespace model

#endif
