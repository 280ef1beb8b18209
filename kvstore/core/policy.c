#include "kvstore/core/policy.h"

#include "base/status.h"

struct candidate {
    uint64_t last_use;
    uint32_t rank;
    uint32_t chunk_id;
};

static bool goes_before(const struct candidate *a, const struct candidate *b)
{
    return a->rank != b->rank ? a->rank < b->rank : a->last_use < b->last_use;
}

static void put(struct policy *policy, uint32_t position, struct candidate candidate)
{
    ((struct candidate *)policy->heap.records)[position] = candidate;
    ((uint32_t *)policy->positions.records)[candidate.chunk_id] = position;
}

// Fills the gap at `position` with `candidate`, moving it up or down to where it belongs.
static void settle(struct policy *policy, uint32_t position, struct candidate candidate)
{
    const struct candidate *heap = policy->heap.records;
    while (position > 1 && goes_before(&candidate, &heap[position / 2])) {
        put(policy, position, heap[position / 2]);
        position /= 2;
    }
    for (uint32_t child = 2 * position; child <= policy->count; child = 2 * position) {
        if (child < policy->count && goes_before(&heap[child + 1], &heap[child])) {
            child++;
        }
        if (!goes_before(&heap[child], &candidate)) {
            break;
        }
        put(policy, position, heap[child]);
        position = child;
    }
    put(policy, position, candidate);
}

void policy_update(struct policy *policy, uint32_t chunk_id, enum eviction_rank rank,
                   uint64_t last_use)
{
    uint32_t *positions = policy->positions.records;
    uint32_t position = positions[chunk_id];
    if (rank != RANK_KEPT) {
        position = position != 0 ? position : ++policy->count;
        settle(policy, position, (struct candidate){last_use, rank, chunk_id});
    } else if (position != 0) {
        struct candidate last = ((struct candidate *)policy->heap.records)[policy->count--];
        positions[chunk_id] = 0;
        if (position <= policy->count) {
            settle(policy, position, last);
        }
    }
}

uint32_t policy_victim(const struct policy *policy)
{
    return policy->count > 0 ? ((const struct candidate *)policy->heap.records)[1].chunk_id : 0;
}

static const struct candidate *first_beneath(const struct policy *policy, uint32_t position,
                                             uint32_t rank)
{
    if (position > policy->count) {
        return NULL;
    }
    const struct candidate *top = (const struct candidate *)policy->heap.records + position;
    if (top->rank >= rank) {
        return top;
    }
    const struct candidate *left = first_beneath(policy, 2 * position, rank);
    const struct candidate *right = first_beneath(policy, 2 * position + 1, rank);
    return !left || (right && goes_before(right, left)) ? right : left;
}

uint32_t policy_first_from(const struct policy *policy, enum eviction_rank rank)
{
    const struct candidate *first = first_beneath(policy, 1, rank);
    return first ? first->chunk_id : 0;
}

kvf_status policy_open(struct policy *policy, uint32_t max_chunks)
{
    *policy = (struct policy){0};
    TRY(arena_open(&policy->heap, sizeof(struct candidate), max_chunks));
    return arena_open(&policy->positions, sizeof(uint32_t), max_chunks);
}

void policy_close(struct policy *policy)
{
    arena_close(&policy->heap);
    arena_close(&policy->positions);
}
