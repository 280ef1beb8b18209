// Which chunk leaves a tier next: the lowest rank, and within a rank the least recently used.
// It knows nothing of chunks but their ids; residency.c gives the ranks.
#ifndef KVFERRY_KVSTORE_CORE_POLICY_H
#define KVFERRY_KVSTORE_CORE_POLICY_H

#include "kvstore/core/arena.h"

enum eviction_rank {
    RANK_SUPERSEDED,
    RANK_COPY,
    RANK_LEAF,
    RANK_LAST_RESORT,
    RANK_UNWRITTEN, // queued for the disk: evicting it loses it
    RANK_KEPT,      // not a candidate
};

struct policy {
    struct arena heap;      // a binary heap, from id 1
    struct arena positions; // for each chunk id, its place in the heap or 0
    uint32_t count;
};

kvf_status policy_open(struct policy *policy, uint32_t max_chunks);
void policy_close(struct policy *policy);
void policy_update(struct policy *policy, uint32_t chunk_id, enum eviction_rank rank,
                   uint64_t last_use);

// 0 if there is no candidate.
uint32_t policy_victim(const struct policy *policy);

// Who would be the victim once those of lower ranks have gone. It visits all of those.
uint32_t policy_first_from(const struct policy *policy, enum eviction_rank rank);

#endif
