#include "kernels/kv/cpu.h"

const struct kv_cpu_kernel *kv_cpu_kernel(size_t index)
{
    static const struct kv_cpu_kernel portable = {"portable", kv_cpu_run_portable,
                                                  kv_cpu_decode_portable};
    const struct kv_cpu_kernel *usable[3];
    size_t count = 0;
#ifdef __x86_64__
    static const struct kv_cpu_kernel avx2 = {"AVX2", kv_cpu_run_avx2, kv_cpu_decode_avx2};
    static const struct kv_cpu_kernel avx512 = {"AVX-512", kv_cpu_run_avx512, kv_cpu_decode_avx512};
    // Before Ice Lake, which brought VBMI2, AVX-512 is the slower of the two at this work.
    bool prefers_avx512 = __builtin_cpu_supports("avx512vbmi2");
    if (prefers_avx512) {
        usable[count++] = &avx512;
    }
    if (__builtin_cpu_supports("avx2")) {
        usable[count++] = &avx2;
    }
    if (!prefers_avx512 && __builtin_cpu_supports("avx512bw")) {
        usable[count++] = &avx512;
    }
#endif
    usable[count++] = &portable;
    return index < count ? usable[index] : NULL;
}
