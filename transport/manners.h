// Keeps the libraries polite inside someone else's program. As they load or start, UCX, libfabric
// and the drivers that it links take over signals, and UCX patches mmap and its kin.
#ifndef KVFERRY_TRANSPORT_MANNERS_H
#define KVFERRY_TRANSPORT_MANNERS_H

#include <signal.h>

#include "transport/backend.h"

enum {
    STANDARD_SIGNALS = 32
};

struct saved_signals {
    struct sigaction actions[STANDARD_SIGNALS];
    stack_t stack;
};

// The first load in a process decides: with `uses_rdma` UCX keeps its memory hooks, which its cache
// of registrations needs.
kvf_status backend_load(const char *name, bool uses_rdma, const struct backend **backend);

void signals_save(struct saved_signals *saved);

// On the same thread. A handler that the host has installed meanwhile stays.
void signals_restore(const struct saved_signals *saved);

#endif
