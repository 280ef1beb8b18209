#include "tools/route/transfers.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"

enum {
    MAX_KEPT_CONNECTIONS = 1024
};

struct transfers {
    struct event_base *events;
    struct event *timer;
    CURLM *multi;
};

static void on_ready(evutil_socket_t fd, short what, void *argument)
{
    struct transfers *transfers = argument;
    int count = 0;
    int actions = (what & EV_READ ? CURL_CSELECT_IN : 0) | (what & EV_WRITE ? CURL_CSELECT_OUT : 0);
    curl_multi_socket_action(transfers->multi, what & EV_TIMEOUT ? CURL_SOCKET_TIMEOUT : fd,
                             actions, &count);
    for (CURLMsg *message; (message = curl_multi_info_read(transfers->multi, &count));) {
        char *owner = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        struct transfer *transfer = (struct transfer *)owner;
        transfer->on_done(transfer->context, message->data.result);
    }
}

// A failure here would end every transfer. Left unwatched, only this one runs into its timeout.
static int watch_socket(CURL *handle, curl_socket_t fd, int wish, void *argument, void *old_event)
{
    (void)handle;
    struct transfers *transfers = argument;
    if (old_event) {
        event_free(old_event);
    }
    struct event *event = NULL;
    if (wish != CURL_POLL_REMOVE) {
        int what = (wish & CURL_POLL_IN ? EV_READ : 0) | (wish & CURL_POLL_OUT ? EV_WRITE : 0);
        event = event_new(transfers->events, fd, (short)(what | EV_PERSIST), on_ready, transfers);
    }
    if (event) {
        event_add(event, NULL);
    }
    curl_multi_assign(transfers->multi, fd, event);
    return 0;
}

static int set_timer(CURLM *multi, long timeout_ms, void *argument)
{
    (void)multi;
    struct transfers *transfers = argument;
    if (timeout_ms < 0) {
        event_del(transfers->timer);
    } else {
        event_add(transfers->timer, TIMEVAL_OF_MS(timeout_ms));
    }
    return 0;
}

kvf_status transfers_open(struct event_base *events, struct transfers **opened)
{
    struct transfers *transfers = calloc(1, sizeof *transfers);
    if (!transfers || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(transfers);
        return FAIL_NO_MEMORY();
    }
    transfers->events = events;
    transfers->timer = evtimer_new(events, on_ready, transfers);
    transfers->multi = curl_multi_init();
    if (!transfers->timer || !transfers->multi) {
        transfers_close(transfers);
        return FAIL_NO_MEMORY();
    }
    curl_multi_setopt(transfers->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(transfers->multi, CURLMOPT_SOCKETDATA, transfers);
    curl_multi_setopt(transfers->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(transfers->multi, CURLMOPT_TIMERDATA, transfers);
    curl_multi_setopt(transfers->multi, CURLMOPT_MAXCONNECTS, (long)MAX_KEPT_CONNECTIONS);
    *opened = transfers;
    return KVF_OK;
}

struct event_base *transfers_events(const struct transfers *transfers)
{
    return transfers->events;
}

void transfers_close(struct transfers *transfers)
{
    if (!transfers) {
        return;
    }
    curl_multi_cleanup(transfers->multi);
    if (transfers->timer) {
        event_free(transfers->timer);
    }
    free(transfers);
    curl_global_cleanup();
}

kvf_status transfers_add(struct transfers *transfers, struct transfer *transfer)
{
    curl_easy_setopt(transfer->handle, CURLOPT_PRIVATE, transfer);
    CURLMcode result = curl_multi_add_handle(transfers->multi, transfer->handle);
    return result == CURLM_OK ? KVF_OK : FAIL(KVF_NO_MEMORY, "%s", curl_multi_strerror(result));
}

void transfers_remove(struct transfers *transfers, struct transfer *transfer)
{
    curl_multi_remove_handle(transfers->multi, transfer->handle);
}
