#include "kvstore/eviction/kinds.h"

#include "base/util.h"

enum {
    FIRST_NEW_FAMILY = 1,
    FIRST_REUSED_FAMILY = FIRST_NEW_FAMILY + USE_STEPS,
    SHORTEST_GAP_BITS = 6,
};

static uint32_t bit_length(uint64_t value)
{
    return value == 0 ? 0 : 64 - (uint32_t)__builtin_clzll(value);
}

bool kind_is_reused(uint32_t kind)
{
    return kind / DETAILS >= FIRST_REUSED_FAMILY;
}

struct usage usage_at(struct usage usage, uint64_t time)
{
    usage.time = LOW_BITS(time, TIME_BITS);
    return usage;
}

uint32_t usage_halvings(struct usage usage)
{
    return bit_length(usage.run_length / 2);
}

static struct usage make_usage(uint64_t time, uint32_t kind, uint32_t earlier_count)
{
    return (struct usage){LOW_BITS(time, TIME_BITS), LOW_BITS(kind, KIND_BITS),
                          (uint8_t)MIN(earlier_count + 1, UINT8_MAX)};
}

struct usage usage_of_new(uint64_t time, struct usage parent)
{
    uint32_t family = MAX(parent.kind / DETAILS, FIRST_NEW_FAMILY);
    uint32_t new_count = parent.run_length;
    if (kind_is_reused(parent.kind)) {
        family = FIRST_NEW_FAMILY + 1 + family - FIRST_REUSED_FAMILY;
        new_count = 0;
    }
    return make_usage(time, family * DETAILS + bit_length(new_count) / 2, new_count);
}

struct usage usage_of_reused(uint64_t time, uint32_t use_count, uint64_t gap, struct usage parent)
{
    uint32_t step = use_count > MOST_USES ? USE_STEPS - 1 : bit_length(use_count - 1);
    uint32_t family = FIRST_REUSED_FAMILY + step - 1;
    uint32_t detail = MIN((bit_length(gap >> SHORTEST_GAP_BITS) + 1) / 2, DETAILS - 1);
    // A chunk that was last used together with its parent shares that one's prospects.
    if (kind_is_reused(parent.kind) && parent.kind % DETAILS == detail) {
        family = MAX(family, parent.kind / DETAILS);
    }
    uint32_t kind = family * DETAILS + detail;
    return make_usage(time, kind, kind == parent.kind ? parent.run_length : 0);
}
