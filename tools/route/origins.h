// The URLs of a flag such as --replicas.
#ifndef KVFERRY_TOOLS_ROUTE_ORIGINS_H
#define KVFERRY_TOOLS_ROUTE_ORIGINS_H

#include "base/buffer.h"
#include "kvferry.h"

struct origin {
    char host[256];      // an IPv6 address has no brackets here
    char authority[272]; // HOST:PORT
    uint16_t port;
    bool is_numeric;
};

// Appends a struct origin for each item of "http://HOST[:PORT],...".
kvf_status origins_read(const char *list, struct buffer *origins);

#endif
