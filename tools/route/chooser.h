// Which replica gets a request. It remembers where prefixes went, in a table of fixed size that
// forgets the oldest. It reads no clock and does no I/O.
#ifndef KVFERRY_TOOLS_ROUTE_CHOOSER_H
#define KVFERRY_TOOLS_ROUTE_CHOOSER_H

#include "kvferry.h"

// What the choice needs to know of a replica.
struct standing {
    uint32_t id;
    uint32_t open_count;   // the caller counts these
    uint32_t recent_count; // the chooser's: the prompts that it has lately sent there
};

struct pick {
    size_t index;        // among the candidates
    size_t prefix_count; // how many of the request's hashes that replica is thought to have
};

struct chooser;

kvf_status chooser_open(uint64_t memory_bytes, struct chooser **chooser);
void chooser_close(struct chooser *chooser);

// Picks one of at least one candidate, and remembers that it has the prefixes from now on.
struct pick chooser_pick(struct chooser *chooser, const uint64_t *hashes, size_t hash_count,
                         struct standing *const *candidates, size_t candidate_count);

#endif
