// What the parts of the server share. Workers read `model`; the rest is the event loop's.
#ifndef KVFERRY_ENGINE_API_STATE_H
#define KVFERRY_ENGINE_API_STATE_H

#include "base/http_service.h"
#include "base/metrics.h"
#include "engine/api/api.h"
#include "engine/api/request.h"
#include "engine/api/workers.h"

enum {
    STATUS_CLIENT_LEFT = 499, // as nginx counts it
    STATUS_LIMIT = 600
};

struct api {
    const struct api_params *params;
    struct served_model model;
    uint64_t started_seconds;
    struct http_service *service;
    struct workers *quick_workers;
    struct workers *bulk_workers; // so that large bodies wait only for each other
    LIST_HEAD(, call) calls;
    uint32_t reading_count; // of calls that have not been read into a request yet
    bool is_draining;

    uint64_t status_counts[STATUS_LIMIT];
    struct histogram first_token[REQUEST_CHAT + 1];
    struct histogram between_tokens[REQUEST_CHAT + 1];
};

#endif
