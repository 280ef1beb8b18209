#include "kvstore/core/holds.h"

#include <stdlib.h>

#include "base/status.h"
#include "kvstore/core/residency.h"

enum {
    MAX_HOLDS = 16384
};

struct hold {
    LIST_ENTRY(hold) link;
    uint64_t id;
    const void *owner;
    uint32_t chunk_count;
    struct chunk *chunks[];
};

static struct hold *find_hold(const struct holds *holds, const void *owner, uint64_t id)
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
    store->holds.count--;
    LIST_REMOVE(hold, link);
    free(hold);
}

kvf_status hold_start(struct store *store, const void *owner, uint64_t id, const kvf_digest *keys,
                      uint32_t key_count)
{
    struct holds *holds = &store->holds;
    struct hold *replaced = find_hold(holds, owner, id);
    if ((!replaced && holds->count >= MAX_HOLDS) || !index_has_room(&store->index, key_count, 0)) {
        return FAIL(KVF_BUSY, "the store has no room for another hold");
    }
    struct hold *hold = malloc(sizeof *hold + key_count * sizeof(struct chunk *));
    if (!hold) {
        return FAIL_NO_MEMORY();
    }
    *hold = (struct hold){.id = id, .owner = owner, .chunk_count = key_count};
    for (uint32_t i = 0; i < hold->chunk_count; i++) {
        hold->chunks[i] = index_add(&store->index, &keys[i]);
        hold->chunks[i]->holds++;
        residency_refresh(store, hold->chunks[i]);
    }
    LIST_INSERT_HEAD(&holds->all, hold, link);
    holds->count++;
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
    kvf_status status = hold_start(store, session, request->id, keys, request->key_count);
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
    if (hold) {
        end_hold(store, hold);
    }
    return true;
}

void holds_forget(struct store *store, const void *owner)
{
    for (struct hold *hold = LIST_FIRST(&store->holds.all), *next; hold; hold = next) {
        next = LIST_NEXT(hold, link);
        if (hold->owner == owner) {
            end_hold(store, hold);
        }
    }
}
