// Holds keep keys from eviction, until their session ends them or goes.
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

void holds_close(struct holds *holds);

// It replaces the owner's hold of the same id.
kvf_status hold_start(struct store *store, const struct session *owner,
                      const struct hold_request *request, const kvf_digest *keys);
bool handle_hold(struct store *store, struct session *session, struct message *message);
bool handle_unhold(struct store *store, struct session *session, struct message *message);

// Ends a session's holds.
void holds_forget(struct store *store, const struct session *session);

#endif
