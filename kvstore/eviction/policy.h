// Which chunk leaves a tier next: one of the lowest rank, and among leaves the one that is worth
// least. It knows nothing of chunks but their ids; residency.c gives the ranks.
//
// A chunk waits among the fresh, and then joins its kind's list. The lists are in order of use, and
// worth mostly rises with age and then falls, so only their ends are compared. A chunk that may not
// leave keeps its place until its turn comes. Then it is set aside, and comes back at the nearer
// end.
//
// The oldest leaf leaves unless another is worth less by a margin. That margin is none while the
// tier has been hitting more than LRU would have, and grows as it falls behind.
#ifndef KVFERRY_KVSTORE_EVICTION_POLICY_H
#define KVFERRY_KVSTORE_EVICTION_POLICY_H

#include "kvstore/core/arena.h"
#include "kvstore/eviction/reuse.h"

enum eviction_rank {
    RANK_SUPERSEDED,
    RANK_COPY,
    RANK_LEAF,
    RANK_LAST_RESORT,
    RANK_UNWRITTEN, // queued for the disk: evicting it loses it
    RANK_KEPT,      // not a candidate
    RANK_ABSENT,    // not in the tier
};

// The chunks of a party can be evicted apart from the others.
#define ALL_PARTIES UINT64_MAX

struct candidacy {
    struct usage usage;
    enum eviction_rank rank;
    uint32_t party; // below 64, and the same for as long as the chunk is in the tier
};

struct policy {
    const struct reuse *reuse;
    struct arena places; // by the chunk's id
    struct party *parties;
    uint32_t party_count;
    uint32_t count; // of chunks in the tier
    int32_t lead;   // in recent hits, over LRU
};

kvf_status policy_open(struct policy *policy, const struct reuse *reuse, uint32_t max_chunks,
                       uint32_t party_count);
void policy_close(struct policy *policy);

// A chunk with a new use, or new to the tier, goes behind all of its kind.
void policy_update(struct policy *policy, uint32_t chunk_id, struct candidacy candidacy);

// Scores a use against LRU. `depth` is from reuse_note.
void policy_score(struct policy *policy, bool was_hit, uint32_t depth);

// Of those parties, by their bits. `lowest_rank` is at most RANK_LEAF. 0 if there is no candidate.
uint32_t policy_victim(struct policy *policy, uint64_t parties, enum eviction_rank lowest_rank);

#endif
