// Carries one client's messages between its socket and the store.
#ifndef KVFERRY_KVSTORE_CONNECTION_H
#define KVFERRY_KVSTORE_CONNECTION_H

#include <event2/event.h>

#include "kvstore/core/store.h"

struct connections {
    struct event_base *events;
    struct store *store;
    LIST_HEAD(, connection) all;
};

// Takes over `fd`, and closes it if it fails.
void connection_start(struct connections *connections, int fd);
void connections_close(struct connections *connections);

#endif
