// HOST:PORT, and what it resolves to.
#ifndef KVFERRY_TRANSPORT_ADDRESS_H
#define KVFERRY_TRANSPORT_ADDRESS_H

#include <netinet/in.h>

#include "transport/transport.h"

enum {
    MAX_RESOLVED = 4
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct address_text {
    char text[TRANSPORT_ADDRESS_BYTES];
};

struct resolved {
    union socket_address items[MAX_RESOLVED];
    size_t count;
    char problem[2 * TRANSPORT_ADDRESS_BYTES]; // if there are none
};

// Takes HOST:PORT, [IPV6]:PORT, or just PORT for 127.0.0.1.
kvf_status address_split(const char *address, struct address_text *host, uint16_t *port);
struct address_text address_join(const char *host, uint16_t port);

// Waits for DNS if it may. If it may not, a name gives KVF_PENDING.
kvf_status address_resolve(const char *address, bool may_wait, struct resolved *resolved);

// Resolves on a thread that nobody has to wait for. One `struct resolved` arrives on `fd`.
kvf_status address_resolve_later(const char *address, int *fd);

struct address_text address_host(const union socket_address *address);
bool address_is_loopback(const union socket_address *address);
bool address_is_wildcard(const union socket_address *address);

#endif
