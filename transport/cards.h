// The network cards of this machine.
#ifndef KVFERRY_TRANSPORT_CARDS_H
#define KVFERRY_TRANSPORT_CARDS_H

#include "base/address.h"
#include "transport/backend.h"

enum {
    MAX_CARDS = 32
};

struct cards {
    struct card items[MAX_CARDS];
    size_t count;
};

// `names` are parted by ',', and are all of one kind.
kvf_status cards_parse(const char *names, struct cards *cards);

// Every RDMA port that is active, in order of name.
void cards_find_rdma(struct cards *cards);

// The interface that has `address`, or else that of the default route, or else any that is up.
struct card cards_find_tcp(const union socket_address *address);

const char *card_kind_name(enum card_kind kind);

#endif
