#include "kvstore/connection.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"
#include "base/private_fd.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 // Linux 6.5
#endif

enum {
    MAX_OUTPUT_BYTES = 2 * MAX_BODY_BYTES,
    // A client closes its socket only when its copies have ended. The kernel closes that of one
    // that is dying while its GPU may still write, so its memory rests until it is gone, or this
    // long.
    QUARANTINE_SECONDS = 5,
};

struct connection {
    struct session session; // first, so that a session leads back to its connection
    LIST_ENTRY(connection) link;
    struct connections *connections;
    int fd;
    int process_fd; // readable once the client has exited, even if a child keeps its socket open
    pid_t pid;
    bool is_expelled; // we wait for it to close its end, and ignore what it sends
    struct buffer input;
    struct event *readable;
    struct event *writable;
    struct event *gone;
};

static void connection_free(struct connection *connection)
{
    store_end_session(connection->connections->store, &connection->session);
    struct event *events[] = {connection->readable, connection->writable, connection->gone};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i]) {
            event_free(events[i]);
        }
    }
    close_fd(&connection->fd);
    close_fd(&connection->process_fd);
    buffer_free(&connection->input);
    LIST_REMOVE(connection, link);
    free(connection);
}

static void on_gone(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    connection_free(argument);
}

static void expel(struct connection *connection)
{
    connection->is_expelled = true;
    store_silence_session(connection->connections->store, &connection->session);
    buffer_free(&connection->session.output);
    event_del(connection->writable);
    shutdown(connection->fd, SHUT_WR);
}

static void hang_up(struct connection *connection)
{
    expel(connection);
    if (connection->session.ticket_count == 0) {
        connection_free(connection);
        return;
    }
    event_del(connection->readable);
    event_add(connection->gone, &(struct timeval){.tv_sec = QUARANTINE_SECONDS});
}

static void send_output(struct connection *connection)
{
    struct session *session = &connection->session;
    if (!wire_send(connection->fd, &session->output, &session->passed_fd)) {
        expel(connection);
    } else if (session->output.size > MAX_OUTPUT_BYTES) {
        LOG_WARNING("closing the connection of process %d: it does not read its replies",
                    connection->pid);
        expel(connection);
    } else if (session->output.size > 0) {
        event_add(connection->writable, NULL);
    }
}

static void on_writable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    send_output(argument);
}

static void on_output(struct session *session)
{
    event_active(((struct connection *)session)->writable, EV_WRITE, 0);
}

static void handle_input(struct connection *connection)
{
    struct store *store = connection->connections->store;
    size_t position = 0;
    struct message message;
    kvf_status status = KVF_OK;
    for (bool is_first = true;
         (status = wire_next(&connection->input, &position, &message)) == KVF_OK &&
         store_handle(store, &connection->session, &message);
         is_first = false) {
        // The client can start copying while we see to the rest. A failure shows again later.
        if (is_first && position < connection->input.size) {
            wire_send(connection->fd, &connection->session.output, &connection->session.passed_fd);
        }
    }
    buffer_drop_front(&connection->input, position);
    if (status != KVF_PENDING) {
        LOG_WARNING("closing the connection of process %d: %s", connection->pid,
                    status == KVF_OK ? kvf_last_error() : "it does not speak kvferry's protocol");
        store->counters.protocol_errors++;
        expel(connection);
    }
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct connection *connection = argument;
    if (!wire_receive(fd, &connection->input, NULL)) {
        hang_up(connection);
    } else if (connection->is_expelled) {
        buffer_clear(&connection->input);
    } else {
        handle_input(connection);
    }
}

// SO_PEERPIDFD also finds a process in another PID namespace.
static void find_process(struct connection *connection)
{
    struct ucred peer = {0};
    socklen_t length = sizeof peer;
    getsockopt(connection->fd, SOL_SOCKET, SO_PEERCRED, &peer, &length);
    connection->pid = peer.pid;
    int fd = -1;
    length = sizeof fd;
    if (getsockopt(connection->fd, SOL_SOCKET, SO_PEERPIDFD, &fd, &length) != 0) {
        fd = (int)syscall(SYS_pidfd_open, peer.pid, 0);
    }
    connection->process_fd = private_fd(fd);
}

void connection_start(struct connections *connections, int fd)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        close_fd(&fd);
        return;
    }
    connection->connections = connections;
    connection->fd = fd;
    connection->session.on_output = on_output;
    find_process(connection);
    store_begin_session(connections->store, &connection->session);
    LIST_INSERT_HEAD(&connections->all, connection, link);

    struct event_base *events = connections->events;
    bool is_watched = connection->process_fd >= 0;
    connection->readable = event_new(events, fd, EV_READ | EV_PERSIST, on_readable, connection);
    connection->writable = event_new(events, fd, EV_WRITE, on_writable, connection);
    connection->gone =
        event_new(events, connection->process_fd, is_watched ? EV_READ : 0, on_gone, connection);
    if (!connection->readable || !connection->writable || !connection->gone ||
        event_add(connection->readable, NULL) != 0 ||
        (is_watched && event_add(connection->gone, NULL) != 0)) {
        connection_free(connection);
    }
}

void connections_close(struct connections *connections)
{
    for (struct connection *connection = LIST_FIRST(&connections->all), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        connection_free(connection);
    }
}
