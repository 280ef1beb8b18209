#include "kernels/kv/cpu.h"

#include "base/util.h"

const struct kv_cpu_kernel *kv_cpu_kernel(size_t index)
{
    static const struct kv_cpu_kernel kernels[] = {
#ifdef __x86_64__
        {"AVX-512", kv_cpu_run_avx512},
        {"AVX2", kv_cpu_run_avx2},
#endif
        {"portable", kv_cpu_run_portable},
    };
#ifdef __x86_64__
    index += __builtin_cpu_supports("avx512f") ? 0 : 1;
    index += __builtin_cpu_supports("avx2") ? 0 : 1;
#endif
    return index < COUNT_OF(kernels) ? &kernels[index] : NULL;
}
