// Which request goes where, who may send it, and the routes that need no worker.
#ifndef KVFERRY_ENGINE_API_ROUTES_H
#define KVFERRY_ENGINE_API_ROUTES_H

#include "engine/api/state.h"

// The two callbacks of an http_service, whose context is a struct api.
void route_request(struct exchange *exchange, void *context);
void explain_refusal(int status, struct buffer *json, void *context);

#endif
