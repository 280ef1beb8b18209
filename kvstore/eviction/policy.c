#include "kvstore/eviction/policy.h"

#include <float.h>
#include <stdlib.h>

#include "base/status.h"

// A party's lists: one for each kind, and then one for each rank.
enum {
    LISTS = KINDS + RANK_ABSENT,
    // This share of the tier, the most recently used, leaves last whatever it is worth. Their
    // requests may still be running, and have more chunks to store behind them.
    FRESH_DIVISOR = 32,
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
    uint64_t is_listed : 1;
    uint64_t is_aside : 1; // in its rank's list, and not its kind's
};

static struct place *place_of(const struct policy *policy, uint32_t id)
{
    return (struct place *)policy->places.records + id;
}

static struct list *list_of(const struct policy *policy, const struct place *place)
{
    return &policy->parties[place->party]
                .lists[place->is_aside ? KINDS + place->rank : place->kind];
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

// One that was set aside only because all others were, too, may be among the youngest.
static bool belongs_first(const struct policy *policy, const struct place *place)
{
    const struct list *list = list_of(policy, place);
    return list->first &&
           2 * (uint64_t)place->time <=
               (uint64_t)place_of(policy, list->first)->time + place_of(policy, list->last)->time;
}

void policy_update(struct policy *policy, uint32_t chunk_id, struct candidacy candidacy)
{
    struct place *place = place_of(policy, chunk_id);
    struct place wanted = {
        .time = candidacy.usage.time,
        .kind = candidacy.usage.kind,
        .party = LOW_BITS(candidacy.party, 6),
        .rank = candidacy.rank,
        .is_listed = candidacy.rank != RANK_ABSENT,
    };
    if (!place->is_listed && !wanted.is_listed) {
        return;
    }
    bool keeps_turn = place->is_listed && wanted.is_listed && place->time == wanted.time &&
                      place->kind == wanted.kind;
    wanted.is_aside =
        wanted.rank < RANK_LEAF || (keeps_turn && place->is_aside && wanted.rank > RANK_LEAF);
    if (keeps_turn && list_of(policy, place) == list_of(policy, &wanted)) {
        place->rank = wanted.rank;
        return;
    }
    if (place->is_listed) {
        unlist(policy, chunk_id);
    }
    policy->count += (uint32_t)wanted.is_listed - place->is_listed;
    *place = wanted;
    if (place->is_listed) {
        enlist(policy, chunk_id, keeps_turn && belongs_first(policy, place));
    }
}

static float worth_of(const struct policy *policy, const struct place *place)
{
    struct usage usage = {.time = place->time, .kind = place->kind};
    bool is_fresh = policy->reuse->now - usage.time < policy->count / FRESH_DIVISOR;
    return is_fresh ? FLT_MAX : reuse_worth(policy->reuse, usage);
}

// Among the heads of those lists of each party. Where worth does not count, or is equal, the
// oldest.
static uint32_t least_head(const struct policy *policy, uint64_t parties, uint32_t first_list,
                           uint32_t end_list)
{
    uint32_t least = 0;
    float least_worth = 0;
    for (uint32_t party = 0; party < policy->party_count; party++) {
        for (uint32_t list = first_list; list < end_list && (parties >> party & 1); list++) {
            uint32_t id = policy->parties[party].lists[list].first;
            if (id == 0) {
                continue;
            }
            const struct place *place = place_of(policy, id);
            float worth = list < KINDS ? worth_of(policy, place) : 0;
            if (least == 0 || worth < least_worth ||
                (worth == least_worth && place->time < place_of(policy, least)->time)) {
                least = id;
                least_worth = worth;
            }
        }
    }
    return least;
}

static uint32_t least_leaf(struct policy *policy, uint64_t parties)
{
    uint32_t id = 0;
    while ((id = least_head(policy, parties, 0, KINDS)) &&
           place_of(policy, id)->rank != RANK_LEAF) {
        unlist(policy, id);
        place_of(policy, id)->is_aside = true;
        enlist(policy, id, false);
    }
    return id;
}

uint32_t policy_victim(struct policy *policy, uint64_t parties, enum eviction_rank lowest_rank)
{
    uint32_t id = 0;
    for (uint32_t rank = lowest_rank; rank < RANK_KEPT && id == 0; rank++) {
        id = rank == RANK_LEAF ? least_leaf(policy, parties)
                               : least_head(policy, parties, KINDS + rank, KINDS + rank + 1);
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
