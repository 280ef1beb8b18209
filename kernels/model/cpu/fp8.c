// The vectors here have 16 bytes, which every processor can work on.
#include "kernels/model/cpu/fp8.h"

#include <string.h>

#include "base/util.h"
#include "kernels/model/attention.h"

typedef float floats __attribute__((vector_size(16)));
typedef int32_t ints __attribute__((vector_size(16)));
typedef uint16_t shorts __attribute__((vector_size(16)));
typedef int16_t signed_shorts __attribute__((vector_size(16)));
typedef uint8_t bytes __attribute__((vector_size(16)));
typedef uint64_t longs __attribute__((vector_size(16)));

enum {
    FLOAT_LANES = sizeof(floats) / sizeof(float),
    SHORT_LANES = sizeof(shorts) / sizeof(uint16_t),
    FP8_SIGN = 0x80,
    FP8_NAN = 0x7f,
    FP8_FRACTION_BITS = 3,
    DROPPED_BITS = 23 - FP8_FRACTION_BITS,
    BIAS_GAP = 127 - 7,
    HALF_STEP = 1 << (10 - FP8_FRACTION_BITS), // the last bit of a code, as it lies in a float16
    HALF_TOP_EXPONENT_BIT = 0x4000,
};

#define LEAST_NORMAL 0x1p-6F
#define SUBNORMAL_ROUNDER 0x1p14F // floats of this size are as far apart as the subnormal codes

static floats load_floats(const float *values)
{
    floats loaded;
    memcpy(&loaded, values, sizeof loaded);
    return loaded;
}

static floats sizes_of(floats values)
{
    return (floats)((ints)values & INT32_MAX);
}

static ints pick(ints mask, ints if_set, ints if_clear)
{
    return (mask & if_set) | (~mask & if_clear);
}

float fp8_scale(const float *values, size_t count)
{
    floats most = (floats){0} + FP8_LEAST_SIZE;
    for (size_t i = 0; i < count; i += FLOAT_LANES) {
        floats sizes = sizes_of(load_floats(values + i));
        most = (floats)pick(sizes > most, (ints)sizes, (ints)most);
    }
    return MAX(MAX(most[0], most[1]), MAX(most[2], most[3])) / FP8_LARGEST;
}

static ints encode_some(floats values)
{
    const floats largest = (floats){0} + FP8_LARGEST;
    const floats rounder = (floats){0} + SUBNORMAL_ROUNDER;
    floats sizes = sizes_of(values);
    ints bits = pick(sizes < largest, (ints)sizes, (ints)largest);
    ints rounded = (bits + ((1 << (DROPPED_BITS - 1)) - 1) + (bits >> DROPPED_BITS & 1));
    ints normal = (rounded >> DROPPED_BITS) - (BIAS_GAP << FP8_FRACTION_BITS);
    ints subnormal = (ints)(sizes + rounder) - (ints)rounder;
    ints is_nan = ~(sizes >= 0);
    return pick(sizes < LEAST_NORMAL, subnormal, normal) | (is_nan & FP8_NAN) |
           (((ints)values < 0) & FP8_SIGN);
}

void fp8_encode(const float *values, size_t count, float scale, void *codes)
{
    for (size_t i = 0; i < count; i += FLOAT_LANES) {
        ints some = encode_some(load_floats(values + i) / scale);
        for (int lane = 0; lane < FLOAT_LANES; lane++) {
            ((uint8_t *)codes)[i + lane] = (uint8_t)some[lane];
        }
    }
}

void fp8_to_halves(const void *codes, size_t count, uint16_t *halves)
{
    for (size_t i = 0; i < count; i += SHORT_LANES) {
        uint64_t eight = 0;
        memcpy(&eight, (const char *)codes + i, sizeof eight);
        bytes spread = __builtin_shufflevector((bytes){0}, (bytes)(longs){eight}, 0, 16, 1, 17, 2,
                                               18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        // The shift copies the sign to the top bit of the exponent. That bit must be set only in
        // NaN, which is the one code where adding a step carries into it.
        shorts some = (shorts)((signed_shorts)spread >> 1);
        some ^= (some + HALF_STEP) & HALF_TOP_EXPONENT_BIT;
        memcpy(halves + i, &some, sizeof some);
    }
}
