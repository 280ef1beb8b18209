// What the benchmarks and the tests do on a GPU besides kvferry: the table of the module
// "bench_cuda". It uses device 0, and each function returns when its work is done.
#ifndef KVFERRY_TOOLS_BENCH_GPU_TOOLS_H
#define KVFERRY_TOOLS_BENCH_GPU_TOOLS_H

#include "base/module.h"

struct gemm_shape {
    int rows;
    int columns;
    int depth;
};

struct gpu_tools {
    struct module_header header;
    const char *(*last_error)(void);

    // Device memory, or pinned host memory.
    kvf_status (*allocate)(size_t size_bytes, bool on_host, void **memory);
    void (*release)(void *memory, bool on_host);

    // Fills device memory with bfloat16 values between -1 and 1.
    kvf_status (*fill)(void *memory, size_t size_bytes, uint64_t seed);
    kvf_status (*copy)(void *target, const void *source, size_t size_bytes);

    // With one cudaMemcpyBatchAsync (KVF_UNSUPPORTED before CUDA 13), or a cudaMemcpyAsync each.
    kvf_status (*copy_pages)(void **targets, void **sources, size_t page_bytes, size_t count,
                             bool batched);

    // Multiplies bfloat16 matrices back to back for about this long, and gives the TFLOP/s.
    kvf_status (*multiply)(struct gemm_shape shape, double seconds, double *rate);

    // Queues on a stream a wait of `delay_ms` and then a copy within the device, and returns at
    // once.
    kvf_status (*copy_later)(void *target, const void *source, size_t size_bytes, uint32_t delay_ms,
                             void **stream);
};

#endif
