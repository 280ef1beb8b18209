// A store on a thread of its own, behind its socket: `kvferry store`, and the embedded store too.
#ifndef KVFERRY_KVSTORE_SERVER_H
#define KVFERRY_KVSTORE_SERVER_H

#include "kvstore/config.h"

struct server;

// Returns once it serves. KVF_PENDING if another store has the socket: it may not answer yet.
kvf_status server_start(const struct store_config *config, struct server **server);

// Drops the clients, writes out what the disk lacks, and frees the server. The status tells
// whether all of that became durable within --flush-timeout-ms.
kvf_status server_stop(struct server *server);

#endif
