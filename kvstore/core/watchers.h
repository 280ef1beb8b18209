// Tells the clients that asked for it when a chunk is lost, or moves between RAM and disk.
#ifndef KVFERRY_KVSTORE_CORE_WATCHERS_H
#define KVFERRY_KVSTORE_CORE_WATCHERS_H

#include "kvstore/core/index.h"
#include "kvstore/wire.h"

struct store;
struct session;

struct watchers {
    LIST_HEAD(, session) sessions;
    struct buffer changes; // not sent yet, since they arise while replies are half written
};

// Call when a chunk's coverage has been derived anew, with what it was before.
void watchers_note(struct watchers *watchers, const struct chunk *chunk, uint16_t was_covered,
                   uint16_t was_in_ram);
void watchers_send(struct watchers *watchers);
void watchers_forget(struct session *session);
bool handle_watch(struct store *store, struct session *session, struct message *message);

#endif
