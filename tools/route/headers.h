// Which headers a proxy passes on: those that are not about one connection.
#ifndef KVFERRY_TOOLS_ROUTE_HEADERS_H
#define KVFERRY_TOOLS_ROUTE_HEADERS_H

#include <stdbool.h>

#include <event2/keyvalq_struct.h>

// Whether every server would read it as the same one header.
bool header_is_well_formed(const char *name, const char *value);

// False is a failure, which ends the passing and is returned.
typedef bool header_taker(void *context, const char *name, const char *value);

bool headers_pass_request(const struct evkeyvalq *headers, header_taker *take, void *context);
bool headers_pass_answer(const struct evkeyvalq *headers, header_taker *take, void *context);

#endif
