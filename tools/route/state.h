// What the router's files share. It belongs to the event loop's thread.
#ifndef KVFERRY_TOOLS_ROUTE_STATE_H
#define KVFERRY_TOOLS_ROUTE_STATE_H

#include "base/http_service.h"
#include "engine/api/workers.h"
#include "tools/route/fleet.h"
#include "tools/route/router.h"

enum prefill_result {
    PREFILL_SKIPPED,
    PREFILL_OVERLAPPED,
    PREFILL_IN_TURN,
    PREFILL_FAILED,
    PREFILL_DROPPED,
    PREFILL_RESULTS,
};

struct router {
    const struct router_params *params;
    struct http_service *service;
    struct transfers *transfers;
    struct workers *workers;
    struct fleet *fleet;      // whose answers the clients get
    struct fleet *prefillers; // or NULL
    LIST_HEAD(, forward) forwards;
    bool is_draining;

    uint64_t status_counts[UPSTREAM_STATUS_LIMIT];
    uint64_t retry_count;
    uint64_t broken_count;
    uint64_t prefill_counts[PREFILL_RESULTS];
    uint64_t complained_ns; // of a prefill replica, for log_is_due
};

#endif
