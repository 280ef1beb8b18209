// HOST:PORT, what it resolves to, and listening there.
#ifndef KVFERRY_BASE_ADDRESS_H
#define KVFERRY_BASE_ADDRESS_H

#include <netinet/in.h>

#include "kvferry.h"

enum {
    MAX_RESOLVED = 4
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4; // its port lies where that of `v6` does
    struct sockaddr_in6 v6;
};

struct address_text {
    char text[KVF_NODE_BYTES];
};

struct resolved {
    union socket_address items[MAX_RESOLVED];
    size_t count;
    char problem[2 * KVF_NODE_BYTES]; // if there are none
};

// Takes HOST:PORT, [IPV6]:PORT, or just PORT for 127.0.0.1.
kvf_status address_split(const char *address, struct address_text *host, uint16_t *port);
struct address_text address_join(const char *host, uint16_t port);

// Waits for DNS if it may. If it may not, a name gives KVF_PENDING.
kvf_status address_resolve(const char *address, bool may_wait, struct resolved *resolved);

// A TCP socket that never blocks. `address` gets the port that the kernel chose, if it had 0, and
// `name` is for the error. Close `*fd` whatever is returned.
kvf_status address_listen(const char *name, union socket_address *address, int *fd);

struct address_text address_host(const union socket_address *address);
uint16_t address_port(const union socket_address *address);
bool address_is_loopback(const union socket_address *address);
bool address_is_wildcard(const union socket_address *address);

#endif
