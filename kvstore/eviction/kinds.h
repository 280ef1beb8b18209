// Sorts the uses of chunks into kinds whose chunks may come back at different rates.
//
// A chunk that has been used before goes by how often, and by how long ago. A new one goes by how
// often the prefix that it extends was used, and by how many new chunks lie between them. The steps
// are powers of two or four, and nothing here says which kinds are worth more.
#ifndef KVFERRY_KVSTORE_EVICTION_KINDS_H
#define KVFERRY_KVSTORE_EVICTION_KINDS_H

#include <stdbool.h>
#include <stdint.h>

enum {
    MOST_USES = 15,
    USE_STEPS = 6, // 1, 2, up to 4, up to 8, up to the most, more
    DETAILS = 8,   // the kinds of a family
    FAMILIES = 1 + USE_STEPS + (USE_STEPS - 1),
    KINDS = FAMILIES * DETAILS,
    KIND_BITS = 7,
    TIME_BITS = 46,
    KIND_UNKNOWN = 0, // not counted since it came, or since the store started
};

// What a chunk keeps of its last use. Starts as {0}.
struct usage {
    uint64_t time : TIME_BITS; // in uses of any chunk
    uint64_t kind : KIND_BITS;
    uint64_t run_length : 8; // of chunks in a row, up to this one, that are new or of its kind
};

struct usage usage_at(struct usage usage, uint64_t time);

// `parent` is {0} for the first chunk of a prompt.
struct usage usage_of_new(uint64_t time, struct usage parent);

// `use_count` includes this use, and `gap` is the time since the last.
struct usage usage_of_reused(uint64_t time, uint32_t use_count, uint64_t gap, struct usage parent);

// A run of chunks mostly comes back as one, so as evidence each doubling of its length counts once.
uint32_t usage_halvings(struct usage usage);

bool kind_is_reused(uint32_t kind);

#endif
