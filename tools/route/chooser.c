// A request goes to a replica that has its longest known prefix, unless that one has too much to
// do. How much is too much depends on whose prefix it is. A conversation's is continued once, and
// is worth some waiting. A system prompt is continued in ever new ways, and is worth a second copy.
#include "tools/route/chooser.h"

#include <stdbool.h>
#include <stdlib.h>

#include "base/status.h"

enum {
    WAYS = 8,          // so also the most replicas on which one prefix is remembered
    SHARED_FORKS = 2,  // a prefix that has been continued in this many ways is no conversation's
    RECENT_LIMIT = 64, // recent counts are halved when one gets here
    CLEAR_MARGIN = 4,  // requests
    SLIGHT_MARGIN = 2,
};

struct entry {
    uint32_t check; // the half of the hash that does not pick the set; 0 in an empty entry
    uint32_t replica_id;
    uint32_t used_at;    // by `pick_count`
    uint32_t fork_count; // of requests that went on from here to something new
};

struct chooser {
    struct entry (*sets)[WAYS];
    size_t set_count;
    uint32_t pick_count; // may wrap, since only differences matter
};

// The candidates that have one prefix.
struct holders {
    size_t count;
    size_t latest; // indexes among the candidates
    size_t least_busy;
    uint32_t fork_count;
};

kvf_status chooser_open(uint64_t memory_bytes, struct chooser **opened)
{
    struct chooser *chooser = calloc(1, sizeof *chooser);
    if (!chooser) {
        return FAIL_NO_MEMORY();
    }
    chooser->set_count = MAX(memory_bytes / sizeof *chooser->sets, 1);
    chooser->sets = calloc(chooser->set_count, sizeof *chooser->sets);
    if (!chooser->sets) {
        free(chooser);
        return FAIL_NO_MEMORY();
    }
    *opened = chooser;
    return KVF_OK;
}

void chooser_close(struct chooser *chooser)
{
    if (chooser) {
        free(chooser->sets);
        free(chooser);
    }
}

static struct entry *set_of(const struct chooser *chooser, uint64_t hash)
{
    return chooser->sets[(uint32_t)hash % chooser->set_count];
}

static uint32_t check_of(uint64_t hash)
{
    return (uint32_t)(hash >> 32) | 1;
}

static uint32_t age_of(const struct chooser *chooser, const struct entry *entry)
{
    return entry->check ? chooser->pick_count - entry->used_at : UINT32_MAX;
}

static bool is_less_busy(const struct standing *one, const struct standing *other)
{
    return one->open_count != other->open_count ? one->open_count < other->open_count
                                                : one->recent_count < other->recent_count;
}

static struct holders find_holders(const struct chooser *chooser, uint64_t hash,
                                   struct standing *const *candidates, size_t candidate_count)
{
    struct holders holders = {0};
    uint32_t least_age = UINT32_MAX;
    const struct entry *set = set_of(chooser, hash);
    for (const struct entry *entry = set; entry < set + WAYS; entry++) {
        for (size_t i = 0; entry->check == check_of(hash) && i < candidate_count; i++) {
            if (candidates[i]->id != entry->replica_id) {
                continue;
            }
            if (age_of(chooser, entry) <= least_age) {
                least_age = age_of(chooser, entry);
                holders.latest = i;
            }
            if (holders.count++ == 0 ||
                is_less_busy(candidates[i], candidates[holders.least_busy])) {
                holders.least_busy = i;
            }
            holders.fork_count = MAX(holders.fork_count, entry->fork_count);
        }
    }
    return holders;
}

static bool is_clearly_busier(const struct standing *holder, const struct standing *idlest)
{
    return holder->open_count >= idlest->open_count + idlest->open_count / 2 + CLEAR_MARGIN;
}

// Recent requests count too: those that come one at a time start conversations, which then stay.
static bool has_more_than_its_share(const struct standing *holder, const struct standing *idlest)
{
    return holder->open_count >= idlest->open_count + idlest->open_count / 4 + SLIGHT_MARGIN ||
           holder->recent_count >= idlest->recent_count + idlest->recent_count / 2 + CLEAR_MARGIN;
}

// Returns whether it was known already.
static bool remember(struct chooser *chooser, uint64_t hash, uint32_t replica_id)
{
    struct entry *set = set_of(chooser, hash);
    struct entry *oldest = set;
    for (struct entry *entry = set; entry < set + WAYS; entry++) {
        if (entry->check == check_of(hash) && entry->replica_id == replica_id) {
            entry->used_at = chooser->pick_count;
            return true;
        }
        oldest = age_of(chooser, entry) > age_of(chooser, oldest) ? entry : oldest;
    }
    *oldest = (struct entry){check_of(hash), replica_id, chooser->pick_count, 0};
    return false;
}

static void set_fork_count(struct chooser *chooser, uint64_t hash, uint32_t fork_count)
{
    struct entry *set = set_of(chooser, hash);
    for (struct entry *entry = set; entry < set + WAYS; entry++) {
        if (entry->check == check_of(hash)) {
            entry->fork_count = MIN(fork_count, SHARED_FORKS);
        }
    }
}

static void count_recent(struct standing *const *candidates, size_t candidate_count, size_t picked)
{
    if (++candidates[picked]->recent_count >= RECENT_LIMIT) {
        for (size_t i = 0; i < candidate_count; i++) {
            candidates[i]->recent_count /= 2;
        }
    }
}

struct pick chooser_pick(struct chooser *chooser, const uint64_t *hashes, size_t hash_count,
                         struct standing *const *candidates, size_t candidate_count)
{
    ASSERT(candidate_count > 0);
    struct pick pick = {0};
    for (size_t i = 1; i < candidate_count; i++) {
        pick.index = is_less_busy(candidates[i], candidates[pick.index]) ? i : pick.index;
    }
    const struct standing *idlest = candidates[pick.index];

    // From the end, since a hash stands for all before it, even for those that were forgotten.
    struct holders holders = {0};
    size_t depth = hash_count;
    while (depth > 0 && holders.count == 0) {
        holders = find_holders(chooser, hashes[--depth], candidates, candidate_count);
    }
    bool forks = holders.count > 0 && depth + 1 < hash_count;
    if (forks && holders.fork_count >= SHARED_FORKS) {
        if (!has_more_than_its_share(candidates[holders.least_busy], idlest)) {
            pick.index = holders.least_busy;
        }
    } else if (holders.count > 0 && !is_clearly_busier(candidates[holders.latest], idlest)) {
        pick.index = holders.latest;
    }

    chooser->pick_count++;
    for (size_t i = 0; i < hash_count; i++) {
        if (remember(chooser, hashes[i], candidates[pick.index]->id)) {
            pick.prefix_count = i + 1;
        }
    }
    if (forks) {
        set_fork_count(chooser, hashes[depth], holders.fork_count + 1);
    }
    if (hash_count > 0) {
        count_recent(candidates, candidate_count, pick.index);
    }
    return pick;
}
