// Brings chunks into RAM before anyone loads them. The store fetches them as its own client, a few
// at a time, and only while no client is waiting for a drive or a peer.
#ifndef KVFERRY_KVSTORE_CORE_PREFETCHES_H
#define KVFERRY_KVSTORE_CORE_PREFETCHES_H

#include <stdbool.h>

struct message;
struct prefetches;
struct session;
struct store;

bool handle_prefetch(struct store *store, struct session *session, struct message *message);

// Returns whether any ticket has begun or ended.
bool prefetches_advance(struct store *store);
void prefetches_close(struct store *store);

#endif
