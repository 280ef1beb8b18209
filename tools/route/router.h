// `kvferry route`: an OpenAI-compatible proxy that picks a replica by prefix and load.
#ifndef KVFERRY_TOOLS_ROUTE_ROUTER_H
#define KVFERRY_TOOLS_ROUTE_ROUTER_H

#include "base/buffer.h"
#include "kvferry.h"

// The counts and times fit in 31 bits.
struct router_params {
    const char *address;      // as http_open takes it
    struct buffer replicas;   // of struct origin
    struct buffer prefillers; // likewise; with any, the replicas are for decoding
    uint64_t min_prefill_tokens;
    uint64_t max_body_bytes;
    uint64_t prefix_memory_bytes;
    uint64_t retry_count; // at most MAX_RETRIES
    uint64_t replica_timeout_ms;
    uint64_t health_interval_ms;
    uint64_t health_timeout_ms;
    uint64_t dns_interval_ms;
    uint64_t drain_timeout_ms;
};

// Serves until SIGTERM or SIGINT, and then drains. SIGPIPE must be ignored.
kvf_status router_serve(const struct router_params *params);

#endif
