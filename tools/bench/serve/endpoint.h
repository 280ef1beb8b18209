// The server under load: its routes, its key and its model.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_ENDPOINT_H
#define KVFERRY_TOOLS_BENCH_SERVE_ENDPOINT_H

#include <curl/curl.h>

#include "base/buffer.h"
#include "base/files.h"

enum {
    HTTP_STATUS_OK = 200
};

struct endpoint {
    struct path base; // ends in /v1
    struct path model;
    struct curl_slist *headers;
    uint64_t timeout_s;
};

// `api_key` may be NULL. So may `model`, for the first that the server lists. Close it whatever
// is returned.
kvf_status endpoint_open(struct endpoint *endpoint, const char *url, const char *api_key,
                         const char *model, uint64_t timeout_s);
void endpoint_close(struct endpoint *endpoint);

// A handle for a route below /v1, which must not outlive the endpoint. NULL without memory.
CURL *endpoint_make_handle(const struct endpoint *endpoint, const char *route);

// The error for a transfer that libcurl gave up on.
kvf_status endpoint_explain(const struct endpoint *endpoint, CURLcode result);

// A write callback that fills a struct buffer, up to a limit.
size_t keep_body(char *bytes, size_t one, size_t size, void *buffer);

#endif
