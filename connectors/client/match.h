// Works out, from what the store has of each chunk, the longest prefix that every group can serve.
#ifndef KVFERRY_CONNECTORS_CLIENT_MATCH_H
#define KVFERRY_CONNECTORS_CLIENT_MATCH_H

#include "connectors/identity/namespace.h"

struct matcher {
    const kvf_namespace *space;
    const struct chunk_state *chain; // of the full chunks, from the first
    uint32_t most_tokens;
    uint32_t token_multiple;
    kvf_match best;
    uint64_t disk_bytes; // that it needs read
};

// How many tokens a chunk that ends at `end_token` could give at most; 0 if none of its own.
uint32_t matcher_reach(const struct matcher *matcher, uint32_t end_token);

// Considers the prefix that ends with this chunk, full or a tail. The chunks before it must be
// complete in every group with full attention.
void matcher_offer(struct matcher *matcher, uint32_t end_token, struct chunk_state state);

// For the best match.
uint32_t matcher_fetch_ms(const struct matcher *matcher, const struct lookup_reply *rates);

#endif
