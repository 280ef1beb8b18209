// One HTTP exchange with the hub: redirects, the token, and what its refusals mean.
#ifndef KVFERRY_ENGINE_CHECKPOINT_HUB_HTTP_H
#define KVFERRY_ENGINE_CHECKPOINT_HUB_HTTP_H

#include <curl/curl.h>

#include "engine/checkpoint/hub_settings.h"

enum {
    HUB_HEADER_BYTES = 256
};

// Keeps its connections between requests. For one thread.
struct hub_http {
    const struct hub_settings *settings;
    const char *model; // for messages
    CURL *curl;
    struct path origin;     // the endpoint's scheme, host and port
    uint64_t retry_after_s; // what the last reply asked for
};

// A status other than KVF_OK ends the request, which then returns it.
typedef kvf_status (*hub_sink)(void *context, const void *bytes, size_t size);

struct hub_request {
    const char *path;    // below the endpoint, already escaped
    uint64_t timeout_ms; // with 0, only a stall ends it
    uint64_t offset;     // of the first byte that the sink wants
    hub_sink sink;       // NULL makes it a HEAD request
    void *context;
};

// As the server sent them; "" for a header that it left out.
struct hub_reply {
    char etag[HUB_HEADER_BYTES];
    char length[HUB_HEADER_BYTES];
    char linked_etag[HUB_HEADER_BYTES]; // the linked ones describe the file behind a redirect
    char linked_size[HUB_HEADER_BYTES];
    char error_code[HUB_HEADER_BYTES];
    char error_message[HUB_HEADER_BYTES];
};

// Close it whatever is returned.
kvf_status hub_http_open(struct hub_http *http, const struct hub_settings *settings,
                         const char *model);
void hub_http_close(struct hub_http *http);

// KVF_UNAVAILABLE says that another try may succeed.
kvf_status hub_http_send(struct hub_http *http, const struct hub_request *request,
                         struct hub_reply *reply);

// Waits before another try, longer with each failure in a row.
void hub_http_pause(const struct hub_http *http, unsigned failure_count);

#endif
