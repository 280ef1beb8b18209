#include "kvstore/eviction/recency.h"

enum {
    WIDENING_BITS = 2 // a ring's slots are four times as wide as the last one's
};

void recency_note_use(struct recency *recency, uint64_t now)
{
    for (uint32_t ring = 0; ring < RECENCY_RINGS; ring++) {
        uint32_t shift = ring * WIDENING_BITS;
        uint32_t *count = &recency->counts[ring][(now >> shift) % RECENCY_SLOTS];
        *count = (now >> shift << shift) == now ? 1 : *count + 1;
    }
}

// The uses that are left in a slot are taken to be spread evenly over it.
static uint32_t count_later(const uint32_t *counts, uint32_t shift, uint64_t time, uint64_t now)
{
    uint64_t slot = time >> shift;
    uint64_t later_ticks = ((slot + 1) << shift) - 1 - time;
    uint32_t count = (uint32_t)(counts[slot % RECENCY_SLOTS] * later_ticks >> shift);
    while (++slot <= now >> shift) {
        count += counts[slot % RECENCY_SLOTS];
    }
    return count;
}

uint32_t recency_note_return(struct recency *recency, uint64_t time, uint64_t now)
{
    uint32_t depth = DEPTH_UNKNOWN;
    for (uint32_t ring = 0; ring < RECENCY_RINGS; ring++) {
        uint32_t shift = ring * WIDENING_BITS;
        if ((now >> shift) - (time >> shift) < RECENCY_SLOTS) {
            if (depth == DEPTH_UNKNOWN) {
                depth = count_later(recency->counts[ring], shift, time, now) - 1; // less its own
            }
            recency->counts[ring][(time >> shift) % RECENCY_SLOTS]--;
        }
    }
    return depth;
}
