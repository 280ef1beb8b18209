// Runs libcurl's transfers on an event loop, over connections that they share.
#ifndef KVFERRY_TOOLS_ROUTE_TRANSFERS_H
#define KVFERRY_TOOLS_ROUTE_TRANSFERS_H

#include <curl/curl.h>
#include <event2/event.h>

#include "kvferry.h"

struct transfers;

struct transfer {
    CURL *handle;
    void (*on_done)(void *context, CURLcode result); // from the loop, and not from inside libcurl
    void *context;
};

kvf_status transfers_open(struct event_base *events, struct transfers **transfers);
struct event_base *transfers_events(const struct transfers *transfers);

// Every transfer must have been removed.
void transfers_close(struct transfers *transfers);

// It must stay where it is until it is removed, whether or not it is done.
kvf_status transfers_add(struct transfers *transfers, struct transfer *transfer);
void transfers_remove(struct transfers *transfers, struct transfer *transfer);

#endif
