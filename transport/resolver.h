// Resolves a peer's address without waiting for DNS.
#ifndef KVFERRY_TRANSPORT_RESOLVER_H
#define KVFERRY_TRANSPORT_RESOLVER_H

#include "base/address.h"
#include "transport/transport.h"

// On a thread that nobody has to wait for. One `struct resolved` arrives on `fd`.
kvf_status address_resolve_later(const char *address, int *fd);

#endif
