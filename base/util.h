// Small helpers that every folder uses.
#ifndef KVFERRY_BASE_UTIL_H
#define KVFERRY_BASE_UTIL_H

#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> // MIN and MAX

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define TIB ((uint64_t)1 << 40)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// For our own mistakes only, and on in every build.
#define ASSERT(condition) ((condition) ? (void)0 : assertion_failed(#condition, __FILE__, __LINE__))

__attribute__((noreturn)) void assertion_failed(const char *condition, const char *file, int line);

// For a bit-field.
#define LOW_BITS(value, count) ((value) & (((uint64_t)1 << (count)) - 1))

static inline uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

static inline uint64_t round_down(uint64_t value, uint64_t multiple)
{
    return value - value % multiple;
}

#endif
