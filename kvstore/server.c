#include "kvstore/server.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/http.h"
#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"
#include "kvstore/connection.h"
#include "kvstore/core/report.h"
#include "kvstore/listener.h"

#define ACCEPT_PAUSE_NS (200 * NS_PER_MS)

enum {
    CLOSE_TIMEOUT_MS = 5000, // for I/O that the kernel has begun
};

struct server {
    struct listener listener;
    struct connections connections;
    struct http_server *http;
    struct event *acceptable;
    struct event *woken;
    struct event *timer;
    uint64_t accept_again_ns; // 0 unless descriptors ran out
    uint64_t flush_timeout_ms;
    int wakeup_fd;
    pthread_t thread;

    pthread_mutex_t lock; // between server_stop and the thread
    pthread_cond_t finished;
    atomic_bool is_stopping;
    bool is_finished;
    kvf_status flush_status;
};

static void on_acceptable(evutil_socket_t listening_fd, short what, void *argument)
{
    (void)what;
    struct server *server = argument;
    int fd = private_fd(accept4(listening_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd >= 0) {
        connection_start(&server->connections, fd);
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        LOG_WARNING("cannot accept a client: %s", error_text(errno));
        event_del(server->acceptable);
        server->accept_again_ns = clock_now_ns() + ACCEPT_PAUSE_NS;
    }
}

// The loop calls store_advance after every event, so these two need only end its wait.
static void on_wakeup(evutil_socket_t fd, short what, void *argument)
{
    (void)argument;
    if (what & EV_READ) {
        wakeup_clear(fd);
    }
}

static void on_metrics(struct evhttp_request *request, void *store)
{
    struct buffer text = {0};
    report_metrics(store, &text);
    if (text.failed) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    } else {
        http_reply(request, "text/plain; version=0.0.4; charset=utf-8", text.data, text.size);
    }
    buffer_free(&text);
}

static void wait_for_events(struct server *server, uint64_t deadline_ns)
{
    if (deadline_ns == NO_DEADLINE) {
        event_del(server->timer);
    } else {
        uint32_t wait_ms = ms_until(deadline_ns);
        event_add(server->timer, TIMEVAL_OF_MS(wait_ms));
    }
    event_base_loop(server->connections.events, EVLOOP_ONCE);
}

static void serve(struct server *server)
{
    while (!server->is_stopping) {
        if (server->accept_again_ns != 0 && clock_now_ns() >= server->accept_again_ns) {
            server->accept_again_ns = 0;
            event_add(server->acceptable, NULL);
        }
        uint64_t next_ns = store_advance(server->connections.store);
        wait_for_events(server,
                        server->accept_again_ns ? MIN(next_ns, server->accept_again_ns) : next_ns);
    }
}

// Their takers may be clients or peers, so all go on being served.
static void serve_leases(struct server *server)
{
    struct store *store = server->connections.store;
    uint64_t deadline_ns = deadline_after_ms(server->flush_timeout_ms);
    store->handoffs.is_closing = true;
    if (store->handoffs.lease_count > 0) {
        LOG_INFO("waiting for %u hand-offs to be taken", store->handoffs.lease_count);
    }
    for (uint64_t next_ns = store_advance(store);
         store->handoffs.lease_count > 0 && clock_now_ns() < deadline_ns;
         next_ns = store_advance(store)) {
        wait_for_events(server, MIN(next_ns, deadline_ns));
    }
}

// The server asks for the flush as a client would.
static kvf_status flush(struct server *server)
{
    struct store *store = server->connections.store;
    struct session session = {0};
    uint64_t deadline_ns = deadline_after_ms(server->flush_timeout_ms);
    store_begin_session(store, &session);
    barrier_start(store, &session, (struct frame){.type = MESSAGE_FLUSH}, 0);
    for (uint64_t next_ns = store_advance(store);
         session.output.size == 0 && clock_now_ns() < deadline_ns; next_ns = store_advance(store)) {
        wait_for_events(server, MIN(next_ns, deadline_ns));
    }
    kvf_status status =
        session.output.size > 0 ? ((const struct frame *)session.output.data)->status : KVF_TIMEOUT;
    store_end_session(store, &session);
    return status;
}

static void stop_listening(struct server *server)
{
    if (server->acceptable) {
        event_free(server->acceptable);
        server->acceptable = NULL;
    }
    listener_stop(&server->listener);
    http_close(server->http);
    server->http = NULL;
    connections_close(&server->connections);
}

static void close_parts(struct server *server)
{
    stop_listening(server);
    store_close(server->connections.store);
    if (server->woken) {
        event_free(server->woken);
    }
    if (server->timer) {
        event_free(server->timer);
    }
    if (server->connections.events) {
        event_base_free(server->connections.events);
    }
    listener_close(&server->listener);
}

static void *run_server(void *argument)
{
    struct server *server = argument;
    serve(server);
    serve_leases(server);
    stop_listening(server);
    kvf_status status = flush(server);
    close_parts(server);
    pthread_mutex_lock(&server->lock);
    server->flush_status = status;
    server->is_finished = true;
    pthread_cond_signal(&server->finished);
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

static kvf_status watch_events(struct server *server)
{
    struct event_base *events = server->connections.events;
    server->acceptable =
        event_new(events, server->listener.fd, EV_READ | EV_PERSIST, on_acceptable, server);
    server->woken = event_new(events, server->wakeup_fd, EV_READ | EV_PERSIST, on_wakeup, NULL);
    server->timer = event_new(events, -1, 0, on_wakeup, NULL);
    if (!server->acceptable || !server->woken || !server->timer ||
        event_add(server->acceptable, NULL) != 0 || event_add(server->woken, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    return KVF_OK;
}

static void announce(const struct server *server, const struct store_config *config)
{
    const struct store *store = server->connections.store;
    if (config->disks.count > 0) {
        LOG_INFO("found %" PRIu64 " chunks in the disk tier of %s, in %" PRIu64 " ms",
                 store_occupancy(store).chunks, format_size(config->disk_bytes).text,
                 (clock_now_ns() - store->started_ns) / NS_PER_MS);
    }
    if (server->http) {
        LOG_INFO("metrics are on port %u", http_port(server->http));
    }
    LOG_INFO("serving %s with %s of RAM%s", config->socket_path,
             format_size(config->ram_bytes).text,
             store->pool.has_huge_pages ? " in huge pages" : "");
}

static kvf_status open_parts(struct server *server, const struct store_config *config)
{
    TRY(listener_claim(&server->listener, config->socket_path, config->socket_group));
    server->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    server->connections.events = server->wakeup_fd >= 0 ? event_base_new() : NULL;
    if (!server->connections.events) {
        return FAIL(KVF_IO_ERROR, "cannot make an event loop: %s", error_text(errno));
    }
    if (config->metrics_address) {
        kvf_status status =
            http_open(server->connections.events, config->metrics_address, &server->http);
        TRY(status == KVF_OK ? KVF_OK : FAIL(status, "--metrics: %s", kvf_last_error()));
    }
    TRY(store_open(config, server->wakeup_fd, &server->connections.store));
    if (server->http) {
        TRY(http_route(server->http, "/metrics", on_metrics, server->connections.store));
    }
    TRY(listener_listen(&server->listener, config->socket_group));
    TRY(watch_events(server));
    announce(server, config);
    return thread_start(&server->thread, "kvf-store", run_server, server);
}

static void server_free(struct server *server)
{
    close_fd(&server->wakeup_fd);
    free(server);
}

kvf_status server_start(const struct store_config *config, struct server **started)
{
    struct server *server = malloc(sizeof *server);
    if (!server) {
        return FAIL_NO_MEMORY();
    }
    *server = (struct server){
        .flush_timeout_ms = config->flush_timeout_ms,
        .wakeup_fd = -1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .finished = PTHREAD_COND_INITIALIZER,
    };
    kvf_status status = open_parts(server, config);
    if (status != KVF_OK) {
        close_parts(server);
        server_free(server);
        return status;
    }
    *started = server;
    return KVF_OK;
}

kvf_status server_stop(struct server *server)
{
    uint64_t deadline_ns = deadline_after_ms(2 * server->flush_timeout_ms + CLOSE_TIMEOUT_MS);
    server->is_stopping = true;
    wakeup_send(server->wakeup_fd);
    pthread_mutex_lock(&server->lock);
    while (!server->is_finished &&
           condition_wait_until(&server->finished, &server->lock, deadline_ns)) {
    }
    bool is_finished = server->is_finished;
    pthread_mutex_unlock(&server->lock);
    if (!is_finished) {
        pthread_detach(server->thread); // and the server is never freed, since it may yet go on
        return FAIL(KVF_TIMEOUT, "a drive does not answer, so the store could not close");
    }
    pthread_join(server->thread, NULL);
    kvf_status status = server->flush_status;
    server_free(server);
    if (status != KVF_OK) {
        return FAIL(status, "not every chunk reached the disk: %s",
                    status == KVF_TIMEOUT ? "--flush-timeout-ms passed" : "a drive failed");
    }
    return KVF_OK;
}
