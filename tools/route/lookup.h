// Asks the system's resolver for a host's addresses without holding up the event loop.
#ifndef KVFERRY_TOOLS_ROUTE_LOOKUP_H
#define KVFERRY_TOOLS_ROUTE_LOOKUP_H

#include <event2/event.h>

#include "kvferry.h"

enum {
    MAX_ADDRESSES = 512
};

struct address {
    char text[80]; // IP:PORT or [IPV6]:PORT
};

struct lookup_result {
    char error[128]; // why, if the count is 0
    size_t count;
    struct address addresses[MAX_ADDRESSES];
};

// Called once, from the loop. It must close the lookup.
typedef void lookup_callback(void *context, const struct lookup_result *result);

struct lookup;

kvf_status lookup_open(struct event_base *events, const char *host, uint16_t port,
                       lookup_callback *on_done, void *context, struct lookup **lookup);

// Never waits for the resolver.
void lookup_close(struct lookup *lookup);

#endif
