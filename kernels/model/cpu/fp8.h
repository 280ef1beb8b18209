// E4M3 numbers: a sign, four bits of exponent and three of fraction, with NaN but no infinity.
// Counts are multiples of 8, and nothing need be aligned.
#ifndef KVFERRY_KERNELS_MODEL_CPU_FP8_H
#define KVFERRY_KERNELS_MODEL_CPU_FP8_H

#include <stddef.h>
#include <stdint.h>

#define FP8_HALF_FACTOR 256.0F

// Of these values, by the rule of kernels/model/attention.h, and not rounded. It passes over NaN.
float fp8_scale(const float *values, size_t count);

// values / scale, to the nearest and ties to even. What is too large becomes the largest.
void fp8_encode(const float *values, size_t count, float scale, void *codes);

// Each becomes the float16 that is exactly its value over FP8_HALF_FACTOR. That takes little more
// than a shift, and leaves the rest to the loops of the processor's own instruction set.
void fp8_to_halves(const void *codes, size_t count, uint16_t *halves);

#endif
