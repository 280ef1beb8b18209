// The number formats of weights, activations and KV, one value at a time.
#ifndef KVFERRY_KERNELS_MODEL_DTYPE_H
#define KVFERRY_KERNELS_MODEL_DTYPE_H

#include <stdbool.h>
#include <stddef.h>

enum dtype {
    DTYPE_FLOAT32,
    DTYPE_BFLOAT16,
    DTYPE_FLOAT16,
};

static inline size_t dtype_bytes(enum dtype dtype)
{
    return dtype == DTYPE_FLOAT32 ? 4 : 2;
}

// As torch and kvf_namespace_params spell it.
const char *dtype_name(enum dtype dtype);
bool dtype_from_name(const char *name, enum dtype *dtype);

// `values` need not be aligned. Writing rounds to the nearest, and ties to even.
float dtype_read(enum dtype dtype, const void *values, size_t index);
void dtype_write(enum dtype dtype, void *values, size_t index, float value);

#endif
