// The transport's thread: it accepts connections, takes the owner's orders and tends the links.
#include <errno.h>

#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "transport/bulk.h"

enum {
    MAX_STRANGERS = 128,
    ACCEPT_PAUSE_US = 200 * 1000,
};

// The oldest goes, so that idle connections cannot keep a peer out.
static void limit_strangers(struct transport *transport)
{
    struct link *oldest = NULL;
    size_t count = 0;
    struct link *link = NULL;
    TAILQ_FOREACH(link, &transport->tended, tended_entry) {
        if (link->is_incoming && link->stage <= LINK_AWAITS_PROOF && !link->has_failed) {
            oldest = oldest ? oldest : link;
            count++;
        }
    }
    if (count > MAX_STRANGERS) {
        link_check(oldest, FAIL(KVF_BUSY, "too many connections have not proved the key"));
    }
}

static void take_orders(struct link *link)
{
    if (!link->is_tended) {
        link->is_tended = true;
        TAILQ_INSERT_TAIL(&link->transport->tended, link, tended_entry);
    }
    STAILQ_CONCAT(&link->reads, &link->submitted);
    if (link->doom || link->transport->is_closing) {
        link->read_status = KVF_CANCELLED;
        link_check(link, FAIL(KVF_CANCELLED, "%s", link->doom ? link->doom : "this node stops"));
    } else if (evbuffer_get_length(link->output) > 0 && event_add(link->writable, NULL) != 0) {
        link_check(link, FAIL_NO_MEMORY());
    }
}

static void on_woken(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct transport *transport = argument;
    wakeup_clear(fd);
    pthread_mutex_lock(&transport->lock);
    struct link *link = NULL;
    LIST_FOREACH(link, &transport->known, known_entry) {
        take_orders(link);
    }
    transport->has_stopped = transport->is_closing;
    pthread_mutex_unlock(&transport->lock);
}

static void on_knock(evutil_socket_t listener_fd, short what, void *argument)
{
    (void)what;
    struct transport *transport = argument;
    union socket_address address = {0};
    int fd = private_fd(accept4(listener_fd, &address.any, &(socklen_t){sizeof address},
                                SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd >= 0 && link_add(transport, address_host(&address).text, fd) == 0) {
        close_fd(&fd);
    } else if (fd < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        // Without a free descriptor the socket stays readable, so the listener must pause.
        LOG_WARNING("cannot accept a peer: %s", error_text(errno));
        event_del(transport->knocked);
        event_add(transport->pause_over, &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
    }
}

static void on_pause_over(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct transport *transport = argument;
    event_add(transport->knocked, NULL);
}

// True if it must be tended again without waiting.
static bool tend(struct link *link)
{
    if (!link->too_late && !link->has_failed) {
        link_launch(link);
        limit_strangers(link->transport);
        return true;
    }
    kvf_status status = link->has_failed || link->stage != LINK_UP ? KVF_OK : bulk_work(link);
    if (status == KVF_PENDING) {
        return true;
    }
    link_check(link, status);
    if (link->has_failed) {
        TAILQ_REMOVE(&link->transport->tended, link, tended_entry);
        link_take_down(link);
    }
    return false;
}

static void *run(void *argument)
{
    struct transport *transport = argument;
    bool is_busy = false;
    while (!transport->has_stopped) {
        event_base_loop(transport->events, EVLOOP_ONCE | (is_busy ? EVLOOP_NONBLOCK : 0));
        is_busy = false;
        for (struct link *link = TAILQ_FIRST(&transport->tended), *next = NULL; link; link = next) {
            next = TAILQ_NEXT(link, tended_entry);
            is_busy |= tend(link);
        }
    }
    return NULL;
}

kvf_status loop_start(struct transport *transport)
{
    struct event_base *events = transport->events = event_base_new();
    if (!events) {
        return FAIL(KVF_IO_ERROR, "cannot make an event loop: %s", error_text(errno));
    }
    transport->woken =
        event_new(events, transport->wakeup_fd, EV_READ | EV_PERSIST, on_woken, transport);
    transport->knocked =
        event_new(events, transport->listener_fd, EV_READ | EV_PERSIST, on_knock, transport);
    transport->pause_over = evtimer_new(events, on_pause_over, transport);
    if (!transport->woken || !transport->knocked || !transport->pause_over ||
        event_add(transport->woken, NULL) != 0 ||
        (transport->listener_fd >= 0 && event_add(transport->knocked, NULL) != 0)) {
        return FAIL_NO_MEMORY();
    }
    TRY(thread_start(&transport->thread, "kvf-transport", run, transport));
    transport->has_thread = true;
    return KVF_OK;
}

void loop_stop(struct transport *transport)
{
    if (transport->has_thread) {
        pthread_mutex_lock(&transport->lock);
        transport->is_closing = true;
        pthread_mutex_unlock(&transport->lock);
        wakeup_send(transport->wakeup_fd);
        pthread_join(transport->thread, NULL);
    }
    // One may have been accepted as the thread stopped.
    for (struct link *link = LIST_FIRST(&transport->known), *next = NULL; link; link = next) {
        next = LIST_NEXT(link, known_entry);
        link_take_down(link);
    }
    struct event *events[] = {transport->woken, transport->knocked, transport->pause_over};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i]) {
            event_free(events[i]);
        }
    }
    if (transport->events) {
        event_base_free(transport->events);
    }
}
