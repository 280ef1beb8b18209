// The last use of recent keys, whether or not their chunks are still here. It forgets the oldest.
#ifndef KVFERRY_KVSTORE_EVICTION_HISTORY_H
#define KVFERRY_KVSTORE_EVICTION_HISTORY_H

#include "kvferry.h"
#include "kvstore/eviction/kinds.h"

enum {
    HISTORY_WAYS = 8, // a set fills a cache line
    HISTORY_AGE_BITS = 28,
    HISTORY_CHECK_BITS = 21,
};

struct past_use {
    uint64_t time : HISTORY_AGE_BITS + 1;
    uint64_t check : HISTORY_CHECK_BITS; // more of the key's hash
    uint64_t kind : KIND_BITS;
    uint64_t halvings : 3;  // of its weight as evidence
    uint64_t use_count : 4; // 0 in an empty place
};

struct history {
    struct past_use (*sets)[HISTORY_WAYS];
    uint32_t set_count; // a power of two
    uint32_t next_swept;
};

kvf_status history_open(struct history *history);
void history_close(struct history *history);

// Makes room for at least twice as many keys, if memory allows.
void history_expect(struct history *history, uint64_t chunk_count);

// The key's place. If it had none, the place has been emptied for it.
struct past_use *history_claim(struct history *history, uint64_t hash, uint64_t now);

// Drops from one more set what is too old to tell its age. Call it for each tick of the clock.
void history_sweep(struct history *history, uint64_t now);

static inline uint64_t past_use_age(struct past_use use, uint64_t now)
{
    return (now - use.time) % ((uint64_t)2 << HISTORY_AGE_BITS);
}

#endif
