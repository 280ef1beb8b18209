// The hash from which the tests make their seeded values.
#ifndef KVFERRY_TESTS_SUPPORT_MIX_BITS_H
#define KVFERRY_TESTS_SUPPORT_MIX_BITS_H

#include <stdint.h>

static inline uint64_t mix_bits(uint64_t value)
{
    value = (value + 0x9e3779b97f4a7c15U) * 0xd6e8feb86659fd93U;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93U;
    return value ^ value >> 32;
}

#endif
