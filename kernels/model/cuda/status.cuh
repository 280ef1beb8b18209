// Passing failures up. Their text is in kv::last_error.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_STATUS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_STATUS_CUH

#include <cstdio>

#include "kernels/kv/cuda_calls.cuh"

#define STATUS_TRY(call)                                                                           \
    do {                                                                                           \
        kvf_status status_ = (call);                                                               \
        if (status_ != KVF_OK) {                                                                   \
            return status_;                                                                        \
        }                                                                                          \
    } while (0)

namespace model
{

inline kvf_status refuse(kvf_status status, const char *reason)
{
    snprintf(kv::last_error, sizeof kv::last_error, "%s", reason);
    return status;
}

} // namespace model

#endif
