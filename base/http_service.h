// An HTTP server for answers that take time: it streams them, and tells when a client has gone.
// Everything happens on the thread that runs the event loop, which must ignore SIGPIPE.
#ifndef KVFERRY_BASE_HTTP_SERVICE_H
#define KVFERRY_BASE_HTTP_SERVICE_H

#include "base/buffer.h"
#include "base/http.h"

struct http_service;

// A request and its answer. It is its handler's until exchange_reply, exchange_end or `on_gone`.
struct exchange;

struct http_service_params {
    const char *address; // as http_open takes it
    uint64_t max_body_bytes;

    // For a client that owes us a request, or takes none of what we have written.
    uint32_t idle_timeout_ms;

    // Gets every request, whatever its path and method.
    void (*handle)(struct exchange *exchange, void *context);

    // Writes the JSON for a request that never reaches `handle`: it is too large, or is not HTTP.
    void (*explain)(int status, struct buffer *json, void *context);
    void *context;
};

kvf_status http_service_open(struct event_base *events, const struct http_service_params *params,
                             struct http_service **service);
struct http_url http_service_url(const struct http_service *service);

// The exchanges whose last byte the kernel has not taken yet.
size_t http_service_exchange_count(const struct http_service *service);

// Every unfinished exchange gets its `on_gone`.
void http_service_close(struct http_service *service);

// For reading only.
struct evhttp_request *exchange_request(const struct exchange *exchange);

// Neither is called from inside one of the calls below.
struct exchange_watcher {
    void (*on_gone)(void *context);
    void (*on_sent)(void *context); // nothing of the stream is unsent now
    void *context;
};

// Needed unless the handler replies at once.
void exchange_watch(struct exchange *exchange, struct exchange_watcher watcher);

void exchange_add_header(struct exchange *exchange, const char *name, const char *value);
void exchange_reply(struct exchange *exchange, int status, const char *content_type,
                    const void *body, size_t body_bytes);

// An answer with status 200, in pieces. A write fails only for lack of memory.
void exchange_begin(struct exchange *exchange, const char *content_type);
bool exchange_write(struct exchange *exchange, const void *bytes, size_t size_bytes);
size_t exchange_unsent_bytes(const struct exchange *exchange);
void exchange_end(struct exchange *exchange);

// As exchange_begin, with any status and only the headers that were added.
void exchange_begin_as(struct exchange *exchange, int status, const char *reason);

// In place of exchange_end: sends what was written, and closes so that the client sees it is a
// part.
void exchange_break_off(struct exchange *exchange);

#endif
