// Holds keep keys from eviction, until their owner ends them or goes.
#ifndef KVFERRY_KVSTORE_CORE_HOLDS_H
#define KVFERRY_KVSTORE_CORE_HOLDS_H

#include <sys/queue.h>

#include "kvstore/wire.h"

struct session;
struct store;

struct holds {
    LIST_HEAD(, hold) all;
    uint32_t count;
};

// `owner` is a session, a manifest, a pull or an offer, and only its address counts. This replaces
// its hold of the same id.
kvf_status hold_start(struct store *store, const void *owner, uint64_t id, const kvf_digest *keys,
                      uint32_t key_count);
bool handle_hold(struct store *store, struct session *session, struct message *message);
bool handle_unhold(struct store *store, struct session *session, struct message *message);

// Ends all of an owner's holds, which every owner does before it goes.
void holds_forget(struct store *store, const void *owner);

#endif
