// Hand-offs: the KV of a prompt on its way from the engine that prefills to the one that decodes.
//
// The first *gives* it, and its store keeps the chunks under a *lease*. The second *takes* it, and
// its store *claims* the lease, pulls each chunk as it appears, and then ends the lease. The two
// stores may be one. It all runs on the store's thread.
#ifndef KVFERRY_KVSTORE_HANDOFF_HANDOFFS_H
#define KVFERRY_KVSTORE_HANDOFF_HANDOFFS_H

#include <sys/queue.h>

#include "kvstore/config.h"
#include "kvstore/wire.h"

struct session;
struct store;

enum {
    REMEMBERED_LEASES = 4096,
    MAX_HANDOFFS = 8192, // in each direction
};

enum lease_end {
    LEASE_RELEASED,  // by its taker
    LEASE_ABANDONED, // by its giver
    LEASE_EXPIRED,
    LEASE_ENDS,
};

// The RAM that hand-offs may hold in one direction. They get their shares in turn.
struct budget {
    uint64_t size_bytes;
    uint64_t granted_bytes;
    TAILQ_HEAD(, manifest) waiting;
};

struct handoffs {
    char node[KVF_NODE_BYTES]; // this one's name
    LIST_HEAD(, lease) leases;
    LIST_HEAD(, take) takes;
    uint32_t lease_count;
    uint32_t take_count;
    struct budget giving;
    struct budget taking; // apart, or two nodes that give to each other could both wait
    uint64_t ended_ids[REMEMBERED_LEASES]; // so that nobody waits for a lease that is gone
    uint64_t ended_count;
    bool has_work; // since handoffs_advance
    bool is_closing;
};

// After the cluster, which names the node.
void handoffs_open(struct store *store, const struct store_config *config);

// Once the clients have gone, and before the cluster closes.
void handoffs_close(struct store *store);

// Returns when to call it again if nothing happens.
uint64_t handoffs_advance(struct store *store, uint64_t now_ns);

// A client or a peer hears no more. What it has given stays until it is taken or expires.
void handoffs_forget(struct store *store, const struct session *session);

// From clients. They return false for a malformed message.
bool handle_give(struct store *store, struct session *session, struct message *message);
bool handle_finish(struct store *store, struct session *session, struct message *message);
bool handle_take(struct store *store, struct session *session, struct message *message);
bool handle_abandon(struct store *store, struct session *session, struct message *message);

// From peers.
bool handle_claim(struct store *store, struct session *session, struct message *message);
bool handle_unlease(struct store *store, struct message *message);

#endif
