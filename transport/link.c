// A link's life, and the writing side of its TCP connection.
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"
#include "transport/bulk.h"

enum {
    SETUP_SECONDS = 3,
    MAX_UNSENT_BYTES = 64 << 20,
    KEEPALIVE_IDLE_SECONDS = 5,
    KEEPALIVE_INTERVAL_SECONDS = 1,
    SILENCE_MS = 10 * 1000, // after which the kernel gives the connection up
};

static void free_link(struct link *link)
{
    if (link->output) {
        evbuffer_free(link->output);
    }
    buffer_free(&link->input);
    free(link->resolved);
    free(link->down);
    free(link);
}

link_id link_add(struct transport *transport, const char *name, int accepted_fd)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link) {
        return 0;
    }
    link->output = evbuffer_new();
    link->down = notice_new(TRANSPORT_LINK_DOWN, 0, REASON_BYTES);
    if (!link->output || !link->down) {
        free_link(link);
        return 0;
    }
    link->transport = transport;
    link->fd = accepted_fd;
    link->is_incoming = accepted_fd >= 0;
    link->read_status = KVF_UNAVAILABLE;
    STAILQ_INIT(&link->submitted);
    STAILQ_INIT(&link->reads);
    if (snprintf(link->name.text, sizeof link->name.text, "%s", name) >= TRANSPORT_ADDRESS_BYTES) {
        link->doom = "the address is too long";
    }
    pthread_mutex_lock(&transport->lock);
    link_id id = link->id = ++transport->last_link_id;
    LIST_INSERT_HEAD(&transport->known, link, known_entry);
    pthread_mutex_unlock(&transport->lock);
    wakeup_send(transport->wakeup_fd);
    return id;
}

void link_check(struct link *link, kvf_status status)
{
    if (status != KVF_OK && !link->has_failed) {
        link->has_failed = true;
        escape_controls(kvf_last_error(), (char *)link->down->room, REASON_BYTES);
        link->down->event.text = (const char *)link->down->room;
    }
}

void link_write_locked(struct link *link, const void *head, size_t head_bytes, const void *body,
                       size_t body_bytes)
{
    if (link->doom) {
        return;
    }
    struct iovec parts[] = {{(void *)head, head_bytes}, {(void *)body, body_bytes}};
    size_t unsent_bytes = evbuffer_get_length(link->output);
    size_t sent_bytes = 0;
    if (unsent_bytes == 0) {
        // An error shows again when the thread writes what is left.
        struct msghdr header = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
        ssize_t sent = sendmsg(link->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
        sent_bytes = (size_t)MAX(sent, 0);
    }
    if (sent_bytes == head_bytes + body_bytes) {
        return;
    }
    if (unsent_bytes + body_bytes > MAX_UNSENT_BYTES) {
        link->doom = "the peer does not take its messages";
    }
    for (size_t i = 0; i < COUNT_OF(parts) && !link->doom; i++) {
        size_t skipped = MIN(sent_bytes, parts[i].iov_len);
        sent_bytes -= skipped;
        if (skipped < parts[i].iov_len &&
            evbuffer_add(link->output, (const char *)parts[i].iov_base + skipped,
                         parts[i].iov_len - skipped) != 0) {
            link->doom = "out of memory";
        }
    }
    if (unsent_bytes == 0 || link->doom) {
        wakeup_send(link->transport->wakeup_fd);
    }
}

void link_write(struct link *link, const void *bytes, size_t size_bytes)
{
    pthread_mutex_lock(&link->transport->lock);
    link_write_locked(link, bytes, size_bytes, NULL, 0);
    pthread_mutex_unlock(&link->transport->lock);
}

void link_send_frame(struct link *link, enum frame_type type, const void *body, size_t body_bytes)
{
    struct link_frame frame = {(uint32_t)body_bytes, type};
    pthread_mutex_lock(&link->transport->lock);
    link_write_locked(link, &frame, sizeof frame, body, body_bytes);
    pthread_mutex_unlock(&link->transport->lock);
}

static void on_writable(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct link *link = argument;
    pthread_mutex_lock(&link->transport->lock);
    bool has_unsent = evbuffer_get_length(link->output) > 0;
    int error = has_unsent && evbuffer_write(link->output, fd) < 0 ? errno : 0;
    has_unsent = evbuffer_get_length(link->output) > 0;
    pthread_mutex_unlock(&link->transport->lock);
    if (error != 0 && error != EAGAIN && error != EINTR) {
        link_check(link, FAIL(KVF_UNAVAILABLE, "the connection broke: %s", error_text(error)));
    } else if (has_unsent && event_add(link->writable, NULL) != 0) {
        link_check(link, FAIL_NO_MEMORY());
    }
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct link *link = argument;
    if (!link->has_failed) {
        link_check(link, conversation_continue(link));
    }
}

static void on_too_late(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct link *link = argument;
    link_check(link, FAIL(KVF_TIMEOUT, "%s within %d s",
                          link->stage == LINK_DIALLING ? "no connection was made"
                                                       : "the peer did not finish the handshake",
                          SETUP_SECONDS));
}

kvf_status link_begin(struct link *link)
{
    static const int options[][3] = {
        {IPPROTO_TCP, TCP_NODELAY, 1},
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS},
        {IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS},
        {IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_MS},
    };
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        setsockopt(link->fd, options[i][0], options[i][1], &options[i][2], sizeof(int));
    }
    struct event_base *events = link->transport->events;
    link->readable = event_new(events, link->fd, EV_READ | EV_PERSIST, on_readable, link);
    link->writable = event_new(events, link->fd, EV_WRITE, on_writable, link);
    if (!link->readable || !link->writable || event_add(link->readable, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    return conversation_begin(link);
}

void link_launch(struct link *link)
{
    link->too_late = evtimer_new(link->transport->events, on_too_late, link);
    if (!link->too_late ||
        event_add(link->too_late, &(struct timeval){.tv_sec = SETUP_SECONDS}) != 0) {
        link_check(link, FAIL_NO_MEMORY());
    } else {
        link_check(link, link->is_incoming ? link_begin(link) : dial_start(link));
    }
}

void link_take_down(struct link *link)
{
    struct transport *transport = link->transport;
    bulk_close(link->bulk);
    struct event *events[] = {link->readable, link->writable, link->too_late};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i]) {
            event_free(events[i]);
        }
    }
    pthread_mutex_lock(&transport->lock);
    LIST_REMOVE(link, known_entry);
    STAILQ_CONCAT(&link->reads, &link->submitted);
    pthread_mutex_unlock(&transport->lock);
    close_fd(&link->fd);
    while (!STAILQ_EMPTY(&link->reads)) {
        struct read *read = STAILQ_FIRST(&link->reads);
        STAILQ_REMOVE_HEAD(&link->reads, entry);
        read_end(transport, read, link->read_status);
    }
    if (!link->is_incoming || link->stage == LINK_UP) {
        link->down->event.link = link->id;
        link->down->event.is_incoming = link->is_incoming;
        notice_post(transport, link->down);
        link->down = NULL;
    }
    free_link(link);
}
