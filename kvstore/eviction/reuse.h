// What a store knows of how its chunks come back. All its tiers go by it.
#ifndef KVFERRY_KVSTORE_EVICTION_REUSE_H
#define KVFERRY_KVSTORE_EVICTION_REUSE_H

#include "kvstore/eviction/forecast.h"
#include "kvstore/eviction/history.h"
#include "kvstore/eviction/recency.h"

struct reuse {
    uint64_t now;
    bool learns; // if not, every chunk is of one kind, and so the least recently used goes first
    struct history history;
    struct recency recency;
    struct census census;
    struct forecast forecast;
};

struct noted_use {
    struct usage usage;
    uint32_t depth; // LRU would have had the chunk in a tier that holds more than this many
};

kvf_status reuse_open(struct reuse *reuse, bool learns);
void reuse_close(struct reuse *reuse);

// Counts a use of the chunk whose key has this hash, in a store of `chunk_count` chunks.
struct noted_use reuse_note(struct reuse *reuse, uint64_t hash, struct usage parent,
                            uint64_t chunk_count);

float reuse_worth(const struct reuse *reuse, struct usage usage);

#endif
