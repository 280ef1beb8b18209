// UCX, libfabric and the drivers that it links take over signals as they load or start. Only the
// environment could stop them, and that is the host program's, so we put the handlers back.
#ifndef KVFERRY_TRANSPORT_SIGNALS_H
#define KVFERRY_TRANSPORT_SIGNALS_H

#include <signal.h>

enum {
    STANDARD_SIGNALS = 32
};

struct saved_signals {
    struct sigaction actions[STANDARD_SIGNALS];
    stack_t stack;
};

void signals_save(struct saved_signals *saved);

// On the same thread. A handler that the host has installed meanwhile stays.
void signals_restore(const struct saved_signals *saved);

#endif
