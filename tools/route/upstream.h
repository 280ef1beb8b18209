// One HTTP request to one replica, and its answer as it comes. All on the event loop's thread.
#ifndef KVFERRY_TOOLS_ROUTE_UPSTREAM_H
#define KVFERRY_TOOLS_ROUTE_UPSTREAM_H

#include <stdbool.h>

#include <event2/keyvalq_struct.h>

#include "tools/route/transfers.h"

struct upstream_request {
    const char *method;
    const char *target;              // the path and the query, as they are to be sent
    const struct evkeyvalq *headers; // or NULL. Only the end-to-end ones are sent.
    const char *body;                // must outlive the upstream
    size_t body_bytes;
    uint32_t silence_timeout_ms;
    bool needs_new_connection;
    bool wants_plain_answer; // whatever encodings the headers accept
};

struct upstream_head {
    int status; // from 200 to below UPSTREAM_STATUS_LIMIT
    char reason[64];
    struct evkeyvalq headers;
};

enum {
    STATUS_TOO_MANY = 429,
    STATUS_BAD_GATEWAY = 502,
    UPSTREAM_STATUS_LIMIT = 600,
};

enum upstream_flow {
    UPSTREAM_TAKEN,
    UPSTREAM_LATER, // the same bytes come again after upstream_resume
    UPSTREAM_STOP,
};

enum upstream_end {
    UPSTREAM_COMPLETE,
    UPSTREAM_STOPPED, // by the watcher
    UPSTREAM_UNREACHABLE,
    UPSTREAM_BROKEN,
    UPSTREAM_SILENT,
};

// Only `on_end` may close the upstream, and it must. `why` lasts until then.
struct upstream_watcher {
    bool (*on_head)(void *context, const struct upstream_head *head); // false stops it
    enum upstream_flow (*on_body)(void *context, const char *bytes, size_t size_bytes);
    void (*on_end)(void *context, enum upstream_end end, const char *why);
    void *context;
};

struct upstream;

// `address` is IP:PORT, and `host` is for the Host header. It calls nothing before it returns.
kvf_status upstream_open(struct transfers *transfers, const char *address, const char *host,
                         const struct upstream_request *request, struct upstream_watcher watcher,
                         struct upstream **upstream);

// May call `on_body` and `on_end`.
void upstream_resume(struct upstream *upstream);

// Closes the connection too, if the answer is not complete.
void upstream_close(struct upstream *upstream);

#endif
