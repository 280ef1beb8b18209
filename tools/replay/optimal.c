// A block's next use is a place in the trace. Its parent is next used no later, and just before it
// if by the same request, so the block whose next use lies furthest is always a leaf.
#include <stdlib.h>

#include "base/status.h"
#include "tools/replay/caches.h"

enum {
    WORD_BITS = 64,
    LEVELS = 11, // enough for any size_t
};

// A set of places. A bit of each level says whether a word of the level beneath has any.
struct places {
    uint64_t *levels[LEVELS];
};

static bool has_place(const struct places *places, size_t place)
{
    return places->levels[0][place / WORD_BITS] >> place % WORD_BITS & 1;
}

static void set_place(struct places *places, size_t place, bool is_in)
{
    for (size_t level = 0; level < LEVELS; level++, place /= WORD_BITS) {
        uint64_t *word = &places->levels[level][place / WORD_BITS];
        uint64_t bit = (uint64_t)1 << place % WORD_BITS;
        *word = is_in ? *word | bit : *word & ~bit;
        is_in = *word != 0;
    }
}

static size_t last_place(const struct places *places)
{
    size_t place = 0;
    for (size_t level = LEVELS; level-- > 0;) {
        place = place * WORD_BITS + WORD_BITS - 1 -
                (size_t)__builtin_clzll(places->levels[level][place]);
    }
    return place;
}

// 0 for a block that is not used again, which is not kept at all.
static size_t *find_next_uses(const struct trace *trace, size_t place_count)
{
    const uint32_t *blocks = trace->blocks.data;
    size_t *next_uses = calloc(place_count + 1, sizeof *next_uses);
    size_t *upcoming = calloc((size_t)trace->block_count + 1, sizeof *upcoming);
    for (size_t place = place_count; next_uses && upcoming && place-- > 0;) {
        next_uses[place] = upcoming[blocks[place]];
        upcoming[blocks[place]] = place;
    }
    if (!upcoming) {
        free(next_uses);
        return NULL;
    }
    free(upcoming);
    return next_uses;
}

static uint64_t count_hits(const struct trace *trace, const size_t *next_uses, struct places *kept,
                           uint64_t capacity)
{
    const size_t *ends = trace->ends.data;
    uint64_t hit_count = 0;
    uint64_t kept_count = 0;
    for (size_t request = 0, place = 0; request < trace_request_count(trace); request++) {
        for (; place < ends[request]; place++) {
            bool is_hit = has_place(kept, place);
            set_place(kept, place, false);
            if (next_uses[place] != 0) {
                set_place(kept, next_uses[place], true);
            }
            hit_count += is_hit;
            kept_count += (uint64_t)(next_uses[place] != 0) - is_hit;
        }
        for (; kept_count > capacity; kept_count--) {
            set_place(kept, last_place(kept), false);
        }
    }
    return hit_count;
}

kvf_status replay_optimal(const struct trace *trace, uint64_t capacity, uint64_t *hit_count)
{
    size_t place_count = BUFFER_COUNT(trace->blocks, uint32_t);
    size_t *next_uses = find_next_uses(trace, place_count);
    struct places kept = {0};
    bool has_memory = next_uses != NULL;
    for (size_t level = 0, count = place_count; level < LEVELS; level++) {
        count = count / WORD_BITS + 1;
        kept.levels[level] = calloc(count, sizeof(uint64_t));
        has_memory &= kept.levels[level] != NULL;
    }
    *hit_count = has_memory ? count_hits(trace, next_uses, &kept, capacity) : 0;
    for (size_t level = 0; level < LEVELS; level++) {
        free(kept.levels[level]);
    }
    free(next_uses);
    return has_memory ? KVF_OK : FAIL_NO_MEMORY();
}
