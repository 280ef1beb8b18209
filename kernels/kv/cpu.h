// Pack and unpack for pages in host memory.
#ifndef KVFERRY_KERNELS_KV_CPU_H
#define KVFERRY_KERNELS_KV_CPU_H

#include "kernels/kv/batch.h"

struct kv_cpu_kernel {
    const char *name; // of the instruction set
    void (*run)(const struct kv_batch *batch);
};

// The kernels that this processor can run, fastest first. Past the last it returns NULL.
const struct kv_cpu_kernel *kv_cpu_kernel(size_t index);

// cpu_kernel.c, compiled once for each instruction set.
void kv_cpu_run_avx512(const struct kv_batch *batch);
void kv_cpu_run_avx2(const struct kv_batch *batch);
void kv_cpu_run_portable(const struct kv_batch *batch);

#endif
