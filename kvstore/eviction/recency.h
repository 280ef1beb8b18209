// How deep a key lies in the order of last uses: an LRU cache has it if it has room for more.
//
// It counts last uses by their time, on rings of ever wider slots, and so needs no room for keys.
#ifndef KVFERRY_KVSTORE_EVICTION_RECENCY_H
#define KVFERRY_KVSTORE_EVICTION_RECENCY_H

#include <stdint.h>

enum {
    RECENCY_RINGS = 13,
    RECENCY_SLOTS = 64,
};

#define DEPTH_UNKNOWN UINT32_MAX

// Starts as {0}.
struct recency {
    uint32_t counts[RECENCY_RINGS][RECENCY_SLOTS];
};

// Call it for each tick of the clock.
void recency_note_use(struct recency *recency, uint64_t now);

// Drops the use at `time`, whose key has been used again `now`. Returns how many other keys have
// been used in between: exactly for the last few, and otherwise to within a slot.
uint32_t recency_note_return(struct recency *recency, uint64_t time, uint64_t now);

#endif
