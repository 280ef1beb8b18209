#include "kernels/model/dtype.h"

#include <math.h>
#include <string.h>

#include "base/util.h"

enum {
    HALF_SIGN = 0x8000,
    HALF_INFINITY = 0x7c00,
    HALF_NAN = 0x7e00,
    HALF_FRACTION_BITS = 10,
    HALF_DROPPED_BITS = 23 - HALF_FRACTION_BITS,
    HALF_BIAS_GAP = 127 - 15,
    BFLOAT_NAN = 0x7fc0,
    BFLOAT_DROPPED_BITS = 16,
};

#define HALF_LEAST_NORMAL 0x1p-14F
#define HALF_LEAST_STEP 0x1p-24F
#define HALF_OVERFLOW 65520.0F

static const char *const names[] = {"float32", "bfloat16", "float16"};

const char *dtype_name(enum dtype dtype)
{
    return names[dtype];
}

bool dtype_from_name(const char *name, enum dtype *dtype)
{
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *dtype = (enum dtype)i;
            return true;
        }
    }
    return false;
}

union float_bits {
    float value;
    uint32_t bits;
};

static float from_half(uint16_t half)
{
    uint32_t size = half & ~HALF_SIGN;
    union float_bits wide = {.bits = (size + (HALF_BIAS_GAP << HALF_FRACTION_BITS))
                                     << HALF_DROPPED_BITS};
    if (size >= HALF_INFINITY) {
        wide.value = size == HALF_INFINITY ? INFINITY : NAN;
    } else if (size >> HALF_FRACTION_BITS == 0) {
        wide.value = (float)size * HALF_LEAST_STEP;
    }
    return half & HALF_SIGN ? -wide.value : wide.value;
}

static uint32_t drop_bits(float value, int count)
{
    uint32_t bits = (union float_bits){value}.bits;
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static uint16_t to_half(float value)
{
    float size = fabsf(value);
    uint32_t half = isnan(size) ? HALF_NAN : HALF_INFINITY;
    if (size < HALF_LEAST_NORMAL) {
        half = (uint32_t)lrintf(size / HALF_LEAST_STEP);
    } else if (size < HALF_OVERFLOW) {
        half = drop_bits(size, HALF_DROPPED_BITS) - (HALF_BIAS_GAP << HALF_FRACTION_BITS);
    }
    return (uint16_t)(half | (signbit(value) ? HALF_SIGN : 0));
}

float dtype_read(enum dtype dtype, const void *values, size_t index)
{
    const char *place = (const char *)values + index * dtype_bytes(dtype);
    union float_bits wide;
    if (dtype == DTYPE_FLOAT32) {
        memcpy(&wide, place, sizeof wide);
        return wide.value;
    }
    uint16_t narrow = 0;
    memcpy(&narrow, place, sizeof narrow);
    wide.bits = (uint32_t)narrow << BFLOAT_DROPPED_BITS;
    return dtype == DTYPE_BFLOAT16 ? wide.value : from_half(narrow);
}

void dtype_write(enum dtype dtype, void *values, size_t index, float value)
{
    char *place = (char *)values + index * dtype_bytes(dtype);
    if (dtype == DTYPE_FLOAT32) {
        memcpy(place, &value, sizeof value);
        return;
    }
    uint16_t narrow = dtype == DTYPE_FLOAT16 ? to_half(value)
                      : isnan(value)         ? BFLOAT_NAN
                                             : (uint16_t)drop_bits(value, BFLOAT_DROPPED_BITS);
    memcpy(place, &narrow, sizeof narrow);
}
