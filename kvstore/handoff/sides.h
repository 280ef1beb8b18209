// Between handoffs.c and its two sides, leases.c and takes.c.
#ifndef KVFERRY_KVSTORE_HANDOFF_SIDES_H
#define KVFERRY_KVSTORE_HANDOFF_SIDES_H

#include "kvstore/handoff/manifest.h"

// Returns when the next claim or lease is due.
uint64_t leases_advance(struct store *store, uint64_t now_ns);

// Ends a lease for its taker, or keeps it from ever starting.
void lease_release(struct store *store, uint64_t id);

// These two ignore an id that is not of that side.
void leases_abandon(struct store *store, const struct session *session, uint64_t frame_id);
void takes_abandon(struct store *store, const struct session *session, uint64_t frame_id);

void leases_forget(struct store *store, const struct session *session);
void leases_close(struct store *store);

// Returns when the next take runs out of time.
uint64_t takes_advance(struct store *store, uint64_t now_ns);
void takes_forget(struct store *store, const struct session *session);

#endif
