#include "kvstore/eviction/policy.h"

#include <stdlib.h>

#include "base/status.h"

// A party's lists: one for each kind, one for the fresh, and then one for each rank.
enum {
    FRESH_LIST = KINDS,
    FIRST_RANK_LIST,
    LISTS = FIRST_RANK_LIST + RANK_ABSENT,
    // This share of the tier, the most recently used, leaves last whatever it is worth. Their
    // requests may still be running, and have more chunks to store behind them.
    FRESH_DIVISOR = 64,
    // A lead of this share of the tier earns full trust. No more than two are remembered, ahead or
    // behind, so that old gains do not cover for new losses.
    TRUST_DIVISOR = 8,
    MOST_TRUSTS = 2,
};

enum shelf {
    SHELF_NONE,
    SHELF_FRESH,
    SHELF_KIND,
    SHELF_ASIDE, // in its rank's list
};

struct party {
    struct list {
        uint32_t first;
        uint32_t last;
    } lists[LISTS];
};

struct place {
    uint32_t previous;
    uint32_t next;
    uint64_t time : TIME_BITS;
    uint64_t kind : KIND_BITS;
    uint64_t party : 6;
    uint64_t rank : 3;
    uint64_t shelf : 2;
};

static struct place *place_of(const struct policy *policy, uint32_t id)
{
    return (struct place *)policy->places.records + id;
}

static struct list *list_of(const struct policy *policy, const struct place *place)
{
    struct list *lists = policy->parties[place->party].lists;
    if (place->shelf == SHELF_ASIDE) {
        return &lists[FIRST_RANK_LIST + place->rank];
    }
    return &lists[place->shelf == SHELF_FRESH ? FRESH_LIST : place->kind];
}

static void unlist(struct policy *policy, uint32_t id)
{
    const struct place *place = place_of(policy, id);
    struct list *list = list_of(policy, place);
    *(place->previous ? &place_of(policy, place->previous)->next : &list->first) = place->next;
    *(place->next ? &place_of(policy, place->next)->previous : &list->last) = place->previous;
}

static void enlist(struct policy *policy, uint32_t id, bool is_first)
{
    struct place *place = place_of(policy, id);
    struct list *list = list_of(policy, place);
    place->previous = is_first ? 0 : list->last;
    place->next = is_first ? list->first : 0;
    *(place->previous ? &place_of(policy, place->previous)->next : &list->first) = id;
    *(place->next ? &place_of(policy, place->next)->previous : &list->last) = id;
}

static void reshelve(struct policy *policy, uint32_t id, enum shelf shelf)
{
    unlist(policy, id);
    place_of(policy, id)->shelf = shelf;
    enlist(policy, id, false);
}

static bool is_fresh(const struct policy *policy, uint64_t time)
{
    return policy->reuse->now - time < policy->count / FRESH_DIVISOR;
}

static void ripen(struct policy *policy, uint32_t party)
{
    const struct list *fresh = &policy->parties[party].lists[FRESH_LIST];
    while (fresh->first && !is_fresh(policy, place_of(policy, fresh->first)->time)) {
        reshelve(policy, fresh->first, SHELF_KIND);
    }
}

static bool belongs_first(const struct policy *policy, const struct place *place)
{
    const struct list *list = list_of(policy, place);
    return list->first &&
           2 * (uint64_t)place->time <=
               (uint64_t)place_of(policy, list->first)->time + place_of(policy, list->last)->time;
}

static enum shelf shelf_for(const struct policy *policy, struct candidacy candidacy,
                            enum shelf kept_shelf)
{
    if (candidacy.rank == RANK_ABSENT) {
        return SHELF_NONE;
    }
    if (candidacy.rank < RANK_LEAF || (kept_shelf == SHELF_ASIDE && candidacy.rank > RANK_LEAF)) {
        return SHELF_ASIDE;
    }
    if (kept_shelf == SHELF_FRESH || kept_shelf == SHELF_KIND) {
        return kept_shelf;
    }
    return is_fresh(policy, candidacy.usage.time) ? SHELF_FRESH : SHELF_KIND;
}

void policy_update(struct policy *policy, uint32_t chunk_id, struct candidacy candidacy)
{
    struct place *place = place_of(policy, chunk_id);
    bool was_listed = place->shelf != SHELF_NONE;
    bool is_listed = candidacy.rank != RANK_ABSENT;
    if (!was_listed && !is_listed) {
        return;
    }
    ripen(policy, candidacy.party);
    bool keeps_turn = was_listed && is_listed && place->time == candidacy.usage.time &&
                      place->kind == candidacy.usage.kind;
    struct place wanted = {
        .time = candidacy.usage.time,
        .kind = candidacy.usage.kind,
        .party = LOW_BITS(candidacy.party, 6),
        .rank = candidacy.rank,
        .shelf = shelf_for(policy, candidacy, keeps_turn ? place->shelf : SHELF_NONE),
    };
    if (keeps_turn && list_of(policy, place) == list_of(policy, &wanted)) {
        place->rank = wanted.rank;
        return;
    }
    if (was_listed) {
        unlist(policy, chunk_id);
    }
    policy->count += (uint32_t)is_listed - was_listed;
    *place = wanted;
    if (is_listed) {
        enlist(policy, chunk_id, keeps_turn && belongs_first(policy, place));
    }
}

static int32_t trusted_lead(const struct policy *policy)
{
    return (int32_t)(1 + policy->count / TRUST_DIVISOR);
}

void policy_score(struct policy *policy, bool was_hit, uint32_t depth)
{
    int32_t most = MOST_TRUSTS * trusted_lead(policy);
    int32_t lead = policy->lead + was_hit - (depth < policy->count);
    policy->lead = MAX(-most, MIN(lead, most));
}

// 1 with full trust, 2 when level with LRU, and 4 at the most behind.
static float margin_of(const struct policy *policy)
{
    return MAX(1, 2 - (float)policy->lead / (float)trusted_lead(policy));
}

static float worth_of(const struct policy *policy, uint32_t id)
{
    const struct place *place = place_of(policy, id);
    return reuse_worth(policy->reuse, (struct usage){.time = place->time, .kind = place->kind});
}

// Among the heads of those lists of each party.
static uint32_t oldest_head(const struct policy *policy, uint64_t parties, uint32_t first_list,
                            uint32_t end_list)
{
    uint32_t oldest = 0;
    for (uint32_t party = 0; party < policy->party_count; party++) {
        for (uint32_t list = first_list; list < end_list && (parties >> party & 1); list++) {
            uint32_t id = policy->parties[party].lists[list].first;
            if (id && (!oldest || place_of(policy, id)->time < place_of(policy, oldest)->time)) {
                oldest = id;
            }
        }
    }
    return oldest;
}

// Among the ends of the kinds' lists. 0 if none is worth less than the limit.
static uint32_t least_end(const struct policy *policy, uint64_t parties, float limit)
{
    uint32_t least = 0;
    for (uint32_t party = 0; party < policy->party_count; party++) {
        for (uint32_t kind = 0; kind < KINDS && (parties >> party & 1); kind++) {
            const struct list *list = &policy->parties[party].lists[kind];
            uint32_t ends[] = {list->first, list->last};
            for (size_t i = 0; i < COUNT_OF(ends) && ends[i]; i++) {
                float worth = worth_of(policy, ends[i]);
                if (worth < limit) {
                    least = ends[i];
                    limit = worth;
                }
            }
        }
    }
    return least;
}

// Whose turn it is, leaf or not.
static uint32_t next_in_turn(const struct policy *policy, uint64_t parties)
{
    uint32_t oldest = oldest_head(policy, parties, 0, KINDS);
    if (oldest == 0) {
        return oldest_head(policy, parties, FRESH_LIST, FRESH_LIST + 1);
    }
    if (place_of(policy, oldest)->rank != RANK_LEAF) {
        return oldest;
    }
    uint32_t least = least_end(policy, parties, worth_of(policy, oldest) / margin_of(policy));
    return least != 0 ? least : oldest;
}

static uint32_t least_leaf(struct policy *policy, uint64_t parties)
{
    for (uint32_t party = 0; party < policy->party_count; party++) {
        ripen(policy, party);
    }
    uint32_t id = 0;
    while ((id = next_in_turn(policy, parties)) && place_of(policy, id)->rank != RANK_LEAF) {
        reshelve(policy, id, SHELF_ASIDE);
    }
    return id;
}

uint32_t policy_victim(struct policy *policy, uint64_t parties, enum eviction_rank lowest_rank)
{
    uint32_t id = 0;
    for (uint32_t rank = lowest_rank; rank < RANK_KEPT && id == 0; rank++) {
        uint32_t list = FIRST_RANK_LIST + rank;
        id = rank == RANK_LEAF ? least_leaf(policy, parties)
                               : oldest_head(policy, parties, list, list + 1);
    }
    return id;
}

kvf_status policy_open(struct policy *policy, const struct reuse *reuse, uint32_t max_chunks,
                       uint32_t party_count)
{
    *policy = (struct policy){.reuse = reuse, .party_count = party_count};
    policy->parties = calloc(party_count, sizeof *policy->parties);
    TRY(policy->parties ? KVF_OK : FAIL_NO_MEMORY());
    return arena_open(&policy->places, sizeof(struct place), max_chunks);
}

void policy_close(struct policy *policy)
{
    arena_close(&policy->places);
    free(policy->parties);
    policy->parties = NULL;
}
