// Replicas that can stand in for each other: every address of some URLs, followed through DNS.
// All on the event loop's thread.
#ifndef KVFERRY_TOOLS_ROUTE_FLEET_H
#define KVFERRY_TOOLS_ROUTE_FLEET_H

#include "tools/route/replica.h"

enum {
    MAX_RETRIES = 15
};

struct fleet_params {
    const struct buffer *origins; // must outlive the fleet
    uint64_t prefix_memory_bytes;
    uint32_t dns_interval_ms;
    struct health_params health;
};

// The replicas that one request has been given. Starts as {0}.
struct tried {
    uint32_t ids[MAX_RETRIES + 1];
    size_t count;
};

struct fleet;

kvf_status fleet_open(const struct fleet_params *params, struct fleet **fleet);

// Every replica must have been given back.
void fleet_close(struct fleet *fleet);

// Whether a healthy replica is left.
bool fleet_has_untried(const struct fleet *fleet, const struct tried *tried);

// Picks one of them for the prefixes in `hashes` and adds it to `tried`, or returns NULL. It counts
// as load, and stays valid, until it is given back. `known_count`, if not NULL, gets how many of
// the hashes it had been sent before.
struct replica *fleet_take(struct fleet *fleet, const struct buffer *hashes, struct tried *tried,
                           size_t *known_count);
void fleet_give_back(struct fleet *fleet, struct replica *replica);

// `prefillers` may be NULL.
void fleet_write_metrics(const struct fleet *fleet, const struct fleet *prefillers,
                         struct buffer *out);

#endif
