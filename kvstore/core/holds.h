// Holds keep keys from eviction: a pin until its client goes, a lease until its deadline.
#ifndef KVFERRY_KVSTORE_CORE_HOLDS_H
#define KVFERRY_KVSTORE_CORE_HOLDS_H

#include <sys/queue.h>

#include "kvstore/wire.h"

struct session;
struct store;

struct holds {
    LIST_HEAD(, hold) all;
    uint32_t pin_count;
    uint32_t lease_count;
    uint64_t next_expiry_ns; // no lease ends before this
};

void holds_open(struct holds *holds);
void holds_close(struct holds *holds);

// A pin of `owner`, or a lease if that is NULL.
kvf_status hold_start(struct store *store, const struct session *owner,
                      const struct hold_request *request, const kvf_digest *keys);
bool handle_hold(struct store *store, struct session *session, struct message *message);
bool handle_unhold(struct store *store, struct session *session, struct message *message);

// Ends a session's pins.
void holds_forget(struct store *store, const struct session *session);

// Ends the leases that are due, and returns when the next may be.
uint64_t holds_advance(struct store *store, uint64_t now_ns);

#endif
