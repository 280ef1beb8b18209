#include "kvstore/eviction/history.h"

#include <stdlib.h>

#include "base/status.h"

// The bits of a hash choose the set from the lowest up, and `check` has those above the first
// table's. So a table can double without the keys, and still tell them apart by 11 bits.
enum {
    FIRST_SET_BITS = 14,
    MOST_SET_BITS = 24,
    KEYS_PER_CHUNK = 2,
};

kvf_status history_open(struct history *history)
{
    *history = (struct history){.set_count = 1 << FIRST_SET_BITS};
    history->sets = calloc(history->set_count, sizeof *history->sets);
    return history->sets ? KVF_OK : FAIL_NO_MEMORY();
}

void history_close(struct history *history)
{
    free(history->sets);
    history->sets = NULL;
}

static bool grow(struct history *history)
{
    size_t count = history->set_count;
    struct past_use(*sets)[HISTORY_WAYS] = realloc(history->sets, 2 * count * sizeof *sets);
    if (!sets) {
        return false;
    }
    for (size_t set = 0; set < count; set++) {
        for (size_t way = 0; way < HISTORY_WAYS; way++) {
            struct past_use use = sets[set][way];
            bool moves = ((uint64_t)use.check << FIRST_SET_BITS) & count;
            sets[set][way] = moves ? (struct past_use){0} : use;
            sets[set + count][way] = moves ? use : (struct past_use){0};
        }
    }
    history->sets = sets;
    history->set_count *= 2;
    return true;
}

void history_expect(struct history *history, uint64_t chunk_count)
{
    while ((uint64_t)history->set_count * HISTORY_WAYS < KEYS_PER_CHUNK * chunk_count &&
           history->set_count < 1 << MOST_SET_BITS && grow(history)) {
    }
}

struct past_use *history_claim(struct history *history, uint64_t hash, uint64_t now)
{
    struct past_use empty = {.check = LOW_BITS(hash >> FIRST_SET_BITS, HISTORY_CHECK_BITS)};
    struct past_use *set = history->sets[hash & (history->set_count - 1)];
    struct past_use *oldest = set;
    uint64_t oldest_age = 0;
    for (struct past_use *use = set; use < set + HISTORY_WAYS; use++) {
        if (use->use_count > 0 && use->check == empty.check) {
            return use;
        }
        uint64_t age = use->use_count > 0 ? past_use_age(*use, now) : UINT64_MAX;
        if (age > oldest_age) {
            oldest = use;
            oldest_age = age;
        }
    }
    *oldest = empty;
    return oldest;
}

void history_sweep(struct history *history, uint64_t now)
{
    struct past_use *set = history->sets[history->next_swept++ & (history->set_count - 1)];
    for (struct past_use *use = set; use < set + HISTORY_WAYS; use++) {
        if (use->use_count > 0 && past_use_age(*use, now) >> HISTORY_AGE_BITS) {
            *use = (struct past_use){0};
        }
    }
}
