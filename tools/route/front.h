// The router as its clients see it: what it answers itself, and what it hands on.
#ifndef KVFERRY_TOOLS_ROUTE_FRONT_H
#define KVFERRY_TOOLS_ROUTE_FRONT_H

#include "tools/route/state.h"

// For struct http_service_params, with a struct router as the context.
void front_handle(struct exchange *exchange, void *context);
void front_explain(int status, struct buffer *json, void *context);

#endif
