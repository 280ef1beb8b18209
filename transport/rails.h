// Chooses the back end and the cards, and registers the memory on each.
#ifndef KVFERRY_TRANSPORT_RAILS_H
#define KVFERRY_TRANSPORT_RAILS_H

#include "base/thread_pool.h"
#include "transport/cards.h"
#include "transport/transport.h"

struct rails {
    const char *backend_name;
    const struct backend *backend;
    struct cards cards;
    struct rail *items[MAX_CARDS]; // one for each card
    struct thread_pool *copiers;   // with several rails of shared memory: a thread for each
};

// `listening` hints at the card for TCP. `stays_local` keeps the libraries' own ports on loopback,
// unless the caller names the devices.
kvf_status rails_open(struct rails *rails, const struct transport_params *params,
                      const union socket_address *listening, bool stays_local);
void rails_close(struct rails *rails);

#endif
