// Pack and unpack for pages in host memory.
#ifndef KVFERRY_KERNELS_KV_CPU_H
#define KVFERRY_KERNELS_KV_CPU_H

#include "kernels/kv/codec.h"

typedef void kv_cpu_run(const struct kv_batch *batch);

// Gives a coded cell's values, up to a whole segment. `stored_bytes` reaches its exceptions, and
// the bytes may be anything.
typedef void kv_cpu_decode(const struct codec_layout *layout, const uint8_t *stored,
                           uint32_t stored_bytes, uint16_t *values);

struct kv_cpu_kernel {
    const char *name; // of the instruction set
    kv_cpu_run *run;
    kv_cpu_decode *decode;
};

// The kernels that this processor can run, fastest first. Past the last it returns NULL.
const struct kv_cpu_kernel *kv_cpu_kernel(size_t index);

// cpu_kernel.c and cpu_codec.c, compiled once for each instruction set.
kv_cpu_run kv_cpu_run_avx512, kv_cpu_run_avx2, kv_cpu_run_portable;
kv_cpu_decode kv_cpu_decode_avx512, kv_cpu_decode_avx2, kv_cpu_decode_portable;

#endif
