// The prefill of a request whose decode is another replica's, through any retries.
#ifndef KVFERRY_TOOLS_ROUTE_PREFILL_H
#define KVFERRY_TOOLS_ROUTE_PREFILL_H

#include "tools/route/bodies.h"
#include "tools/route/state.h"

// All of it outlives the prefill.
struct prefill_params {
    struct router *router;
    const struct upstream_request *request; // the client's
    const struct buffer *hashes;
    const struct bodies *bodies;

    // What the decode was to be told has changed. It may close the prefill.
    void (*on_change)(void *context);
    void *context;
};

struct prefill;

// NULL for lack of memory. It calls nothing before it returns.
struct prefill *prefill_start(const struct prefill_params *params);

// Takes NULL.
void prefill_close(struct prefill *prefill);

// The kv_transfer_params for the decode, or NULL while it must wait. A replica's node is known from
// its last answer, and then the decode need not wait for this one.
json_t *prefill_handoff(const struct prefill *prefill);
bool prefill_is_going(const struct prefill *prefill);

// Turns to another replica, if it is waiting for the one of this id.
void prefill_leave(struct prefill *prefill, uint32_t replica_id);

#endif
