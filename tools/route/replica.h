// One address that serves the model, and the checks of its health. All on the event loop's thread.
#ifndef KVFERRY_TOOLS_ROUTE_REPLICA_H
#define KVFERRY_TOOLS_ROUTE_REPLICA_H

#include <sys/queue.h>

#include "tools/route/chooser.h"
#include "tools/route/lookup.h"
#include "tools/route/origins.h"
#include "tools/route/upstream.h"

struct replica;

struct health_params {
    struct transfers *transfers;
    uint32_t interval_ms;
    uint32_t timeout_ms;

    // It has left several checks in a row unanswered: it is frozen or cut off, not just draining.
    void (*on_silent)(void *context, struct replica *replica);
    void *context;
};

struct replica {
    struct standing standing; // first, so that a pointer to it is one to the replica
    TAILQ_ENTRY(replica) link;
    const struct origin *origin;
    struct address address;
    bool is_healthy;
    bool is_retired; // its name no longer has this address
    uint64_t request_count;
    uint64_t failure_count;
    char node[KVF_NODE_BYTES]; // of its store, as its last prefill named it; or ""

    const struct health_params *health;
    struct event *check_due;
    struct upstream *check;
    int check_status;
    uint32_t silent_count;
    bool was_judged;
};

// It is checked at once, and is not healthy before. `origin` and `health` must outlive it.
kvf_status replica_open(const struct origin *origin, const struct address *address,
                        const struct health_params *health, struct replica **replica);
void replica_close(struct replica *replica);

// Counts and logs a request that did not complete. `what` is such as "a prefill".
void replica_note_end(struct replica *replica, enum upstream_end end, const char *what,
                      const char *why);

#endif
