#include "kvstore/core/holds.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/core/residency.h"

enum {
    MAX_HOLDS = 16384
};

struct hold {
    LIST_ENTRY(hold) link;
    uint64_t id;
    const struct session *owner; // NULL for a lease
    uint64_t expiry_ns;
    uint32_t chunk_count;
    struct chunk *chunks[];
};

void holds_open(struct holds *holds)
{
    *holds = (struct holds){.next_expiry_ns = NO_DEADLINE};
}

void holds_close(struct holds *holds)
{
    for (struct hold *hold = LIST_FIRST(&holds->all), *next; hold; hold = next) {
        next = LIST_NEXT(hold, link);
        free(hold);
    }
}

static uint32_t *count_of(struct holds *holds, const struct hold *hold)
{
    return hold->owner ? &holds->pin_count : &holds->lease_count;
}

static struct hold *find_hold(const struct holds *holds, const struct session *owner, uint64_t id)
{
    struct hold *hold = LIST_FIRST(&holds->all);
    while (hold && (hold->id != id || hold->owner != owner)) {
        hold = LIST_NEXT(hold, link);
    }
    return hold;
}

static void end_hold(struct store *store, struct hold *hold)
{
    for (uint32_t i = 0; i < hold->chunk_count; i++) {
        hold->chunks[i]->holds--;
        residency_refresh(store, hold->chunks[i]);
    }
    --*count_of(&store->holds, hold);
    LIST_REMOVE(hold, link);
    free(hold);
}

kvf_status hold_start(struct store *store, const struct session *owner,
                      const struct hold_request *request, const kvf_digest *keys)
{
    struct holds *holds = &store->holds;
    struct hold *replaced = find_hold(holds, owner, request->id);
    if ((!replaced && holds->pin_count + holds->lease_count >= MAX_HOLDS) ||
        !index_has_room(&store->index, request->key_count, 0)) {
        return FAIL(KVF_BUSY, "the store has no room for another hold");
    }
    struct hold *hold = malloc(sizeof *hold + request->key_count * sizeof(struct chunk *));
    if (!hold) {
        return FAIL_NO_MEMORY();
    }
    *hold = (struct hold){
        .id = request->id,
        .owner = owner,
        .expiry_ns = owner ? NO_DEADLINE : deadline_after_ms(request->lease_ms),
        .chunk_count = request->key_count,
    };
    for (uint32_t i = 0; i < hold->chunk_count; i++) {
        hold->chunks[i] = index_add(&store->index, &keys[i]);
        hold->chunks[i]->holds++;
        residency_refresh(store, hold->chunks[i]);
    }
    LIST_INSERT_HEAD(&holds->all, hold, link);
    ++*count_of(holds, hold);
    holds->next_expiry_ns = MIN(holds->next_expiry_ns, hold->expiry_ns);
    if (replaced) {
        end_hold(store, replaced);
    }
    return KVF_OK;
}

bool handle_hold(struct store *store, struct session *session, struct message *message)
{
    const struct hold_request *request = MESSAGE_TAKE(message, struct hold_request, 1);
    const kvf_digest *keys = request ? MESSAGE_TAKE(message, kvf_digest, request->key_count) : NULL;
    if (!keys) {
        return false;
    }
    kvf_status status = hold_start(store, request->lease_ms == 0 ? session : NULL, request, keys);
    if (status == KVF_OK) {
        session_reply(session, MESSAGE_HOLD, message->frame.id, NULL, 0);
    } else {
        session_refuse(session, MESSAGE_HOLD, message->frame.id, status);
    }
    return true;
}

bool handle_unhold(struct store *store, struct session *session, struct message *message)
{
    const uint64_t *id = MESSAGE_TAKE(message, uint64_t, 1);
    if (!id) {
        return false;
    }
    struct hold *hold = find_hold(&store->holds, session, *id);
    hold = hold ? hold : find_hold(&store->holds, NULL, *id);
    if (hold) {
        end_hold(store, hold);
    }
    return true;
}

void holds_forget(struct store *store, const struct session *session)
{
    for (struct hold *hold = LIST_FIRST(&store->holds.all), *next; hold; hold = next) {
        next = LIST_NEXT(hold, link);
        if (hold->owner == session) {
            end_hold(store, hold);
        }
    }
}

uint64_t holds_advance(struct store *store, uint64_t now_ns)
{
    struct holds *holds = &store->holds;
    if (now_ns < holds->next_expiry_ns) {
        return holds->next_expiry_ns;
    }
    holds->next_expiry_ns = NO_DEADLINE;
    for (struct hold *hold = LIST_FIRST(&holds->all), *next; hold; hold = next) {
        next = LIST_NEXT(hold, link);
        if (hold->expiry_ns <= now_ns) {
            end_hold(store, hold);
        } else {
            holds->next_expiry_ns = MIN(holds->next_expiry_ns, hold->expiry_ns);
        }
    }
    return holds->next_expiry_ns;
}
