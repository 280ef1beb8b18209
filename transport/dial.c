// From an address to a connected socket, without ever waiting.
#include <errno.h>
#include <stdlib.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "transport/resolver.h"
#include "transport/state.h"

// While a link is dialling, `readable` is whichever event it waits for.
static kvf_status wait_for(struct link *link, short what, event_callback_fn then)
{
    link->readable = event_new(link->transport->events, link->fd, what, then, link);
    return link->readable && event_add(link->readable, NULL) == 0 ? KVF_OK : FAIL_NO_MEMORY();
}

static void stop_waiting(struct link *link)
{
    event_free(link->readable);
    link->readable = NULL;
}

static void on_connected(evutil_socket_t fd, short what, void *argument);

// If none is left, the last error stands.
static kvf_status try_next_address(struct link *link)
{
    while (link->next_address < link->resolved->count) {
        const union socket_address *address = &link->resolved->items[link->next_address++];
        if (link->transport->keys.count == 0 && !address_is_loopback(address)) {
            set_last_error("a peer beyond loopback needs a cluster key: give --key-file");
            continue;
        }
        close_fd(&link->fd);
        link->fd = private_fd(
            socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
        if (link->fd >= 0 &&
            (connect(link->fd, &address->any, sizeof *address) == 0 || errno == EINPROGRESS)) {
            return wait_for(link, EV_WRITE, on_connected);
        }
        set_last_error("cannot connect: %s", error_text(errno));
    }
    return KVF_UNAVAILABLE;
}

static void on_connected(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct link *link = argument;
    stop_waiting(link);
    int error = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error != 0) {
        set_last_error("cannot connect: %s", error_text(error));
    }
    link_check(link, error == 0 ? link_begin(link) : try_next_address(link));
}

static void on_resolved(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct link *link = argument;
    stop_waiting(link);
    if (recv(fd, link->resolved, sizeof *link->resolved, 0) != sizeof *link->resolved) {
        link_check(link, FAIL(KVF_IO_ERROR, "the resolver gave no answer"));
        return;
    }
    set_last_error("%s", link->resolved->problem);
    link_check(link, try_next_address(link));
}

kvf_status dial_start(struct link *link)
{
    link->resolved = malloc(sizeof *link->resolved);
    if (!link->resolved) {
        return FAIL_NO_MEMORY();
    }
    kvf_status status = address_resolve(link->name.text, false, link->resolved);
    if (status != KVF_PENDING) {
        return status == KVF_OK ? try_next_address(link) : status;
    }
    TRY(address_resolve_later(link->name.text, &link->fd));
    return wait_for(link, EV_READ, on_resolved);
}
