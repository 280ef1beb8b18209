#include "base/http_service.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include <event2/buffer.h>
#include <event2/bufferevent.h>

#include "base/clock.h"
#include "base/private_fd.h"
#include "base/status.h"

enum {
    INPUT_SLACK_BYTES = 64 * 1024, // for headers and the start of the next request
    MAX_ERROR_PAGE_BYTES = 512,
    LINGER_MS = 10 * 1000
};

// The connection of a refused request. Closing it while the client still sends would reset it, and
// most clients would then report that in place of our answer.
struct lingerer {
    LIST_ENTRY(lingerer) link;
    struct event *readable;
    uint64_t deadline_ns;
    int fd;
};

struct http_service {
    struct http_service_params params;
    struct event_base *events;
    struct http_server *server;
    struct timeval idle_timeout;
    size_t exchange_count;
    bool is_writing_piece;
    LIST_HEAD(, lingerer) lingerers;
};

struct exchange {
    struct http_service *service;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    struct exchange_watcher watcher;
};

static void lingerer_free(struct lingerer *lingerer)
{
    LIST_REMOVE(lingerer, link);
    if (lingerer->readable) {
        event_free(lingerer->readable);
    }
    close_fd(&lingerer->fd);
    free(lingerer);
}

static void on_unwanted_input(evutil_socket_t fd, short what, void *argument)
{
    struct lingerer *lingerer = argument;
    char discarded[INPUT_SLACK_BYTES];
    ssize_t count = what & EV_READ ? recv(fd, discarded, sizeof discarded, 0) : 0;
    if (count == 0 || (count < 0 && errno != EAGAIN) || clock_now_ns() > lingerer->deadline_ns) {
        lingerer_free(lingerer);
    }
}

static void linger(struct http_service *service, int fd)
{
    struct lingerer *lingerer = calloc(1, sizeof *lingerer);
    if (!lingerer) {
        return;
    }
    LIST_INSERT_HEAD(&service->lingerers, lingerer, link);
    lingerer->deadline_ns = deadline_after_ms(LINGER_MS);
    lingerer->fd = private_fd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (lingerer->fd >= 0) {
        lingerer->readable = event_new(service->events, lingerer->fd, EV_READ | EV_PERSIST,
                                       on_unwanted_input, lingerer);
    }
    if (!lingerer->readable ||
        event_add(lingerer->readable, &(struct timeval){.tv_sec = LINGER_MS / 1000}) != 0) {
        lingerer_free(lingerer);
    }
}

// The socket that the loop is reading from at this moment, or -1.
static int socket_in_hand(const struct http_service *service)
{
    struct event *running = event_base_get_running_event(service->events);
    return running ? event_get_fd(running) : -1;
}

// evhttp sets no bound on the length line of a chunk, or on what comes while it answers.
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    struct http_service *service = argument;
    size_t size = evbuffer_get_length(input);
    if (change->n_added > 0 && size > INPUT_SLACK_BYTES &&
        size - INPUT_SLACK_BYTES > service->params.max_body_bytes) {
        shutdown(socket_in_hand(service), SHUT_RDWR);
    }
}

static void replace_page(struct http_service *service, struct evbuffer *output, const char *page)
{
    struct buffer json = {0};
    int status = (int)strtol(page + strlen("HTTP/1.1"), NULL, 10);
    service->params.explain(status, &json, service->params.context);
    if (!json.failed) {
        evbuffer_unfreeze(output, 1);
        evbuffer_drain(output, evbuffer_get_length(output));
        evbuffer_freeze(output, 1);
        evbuffer_add_printf(output,
                            "%.*s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                            "Connection: close\r\n\r\n%.*s",
                            (int)strcspn(page, "\r"), page, json.size, (int)json.size,
                            (const char *)json.data);
    }
    buffer_free(&json);
}

// libevent 2.1 refuses some requests by itself, in HTML, and has no hook for that. So the page is
// caught here, before any of it is sent.
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *argument)
{
    static const char start[] = "HTTP/1.";
    static const char end[] = "</BODY></HTML>\n";
    struct http_service *service = argument;
    char page[MAX_ERROR_PAGE_BYTES];
    size_t size = evbuffer_get_length(output);
    if (service->is_writing_piece || change->n_added < strlen(end) || size >= sizeof page) {
        return;
    }
    // Unlike copying, this works on a buffer whose start is frozen.
    const unsigned char *bytes = evbuffer_pullup(output, -1);
    if (!bytes || memcmp(bytes, start, strlen(start)) != 0 ||
        memcmp(bytes + size - strlen(end), end, strlen(end)) != 0) {
        return;
    }
    memcpy(page, bytes, size);
    page[size] = '\0';
    replace_page(service, output, page);
    linger(service, socket_in_hand(service));
}

static struct bufferevent *make_stream(struct event_base *events, void *service)
{
    struct bufferevent *stream = bufferevent_socket_new(events, -1, 0);
    if (stream) {
        evbuffer_add_cb(bufferevent_get_input(stream), on_input, service);
        evbuffer_add_cb(bufferevent_get_output(stream), on_output, service);
    }
    return stream;
}

static void exchange_free(struct exchange *exchange)
{
    exchange->service->exchange_count--;
    free(exchange);
}

static void on_answered(struct evhttp_request *request, void *argument)
{
    (void)request;
    struct exchange *exchange = argument;
    const struct timeval *timeout = &exchange->service->idle_timeout;
    evhttp_connection_set_closecb(exchange->connection, NULL, NULL);
    bufferevent_set_timeouts(evhttp_connection_get_bufferevent(exchange->connection), timeout,
                             timeout);
    exchange_free(exchange);
}

static void on_closed(struct evhttp_connection *connection, void *argument)
{
    (void)connection;
    struct exchange *exchange = argument;
    if (exchange->watcher.on_gone) {
        exchange->watcher.on_gone(exchange->watcher.context);
    }
    // evhttp lets go of a request whose client left before its answer was complete.
    if (!evhttp_request_get_connection(exchange->request)) {
        evhttp_request_free(exchange->request);
    }
    exchange_free(exchange);
}

// evhttp stops reading until an answer begins, and so misses a hang-up; after that it takes a
// client that only listens for idle. Input that comes meanwhile waits in the buffer.
static void listen_for_hang_up(struct exchange *exchange)
{
    struct bufferevent *stream = evhttp_connection_get_bufferevent(exchange->connection);
    bufferevent_data_cb on_write = NULL;
    bufferevent_event_cb on_event = NULL;
    void *argument = NULL;
    bufferevent_getcb(stream, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(stream, NULL, on_write, on_event, argument);
    bufferevent_enable(stream, EV_READ); // first, since only a pending event forgets its timeout
    bufferevent_set_timeouts(stream, NULL, &exchange->service->idle_timeout);
}

static void on_request(struct evhttp_request *request, void *argument)
{
    struct http_service *service = argument;
    struct exchange *exchange = malloc(sizeof *exchange);
    if (!exchange) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    *exchange = (struct exchange){
        .service = service,
        .request = request,
        .connection = evhttp_request_get_connection(request),
    };
    service->exchange_count++;
    evhttp_connection_set_closecb(exchange->connection, on_closed, exchange);
    evhttp_request_set_on_complete_cb(request, on_answered, exchange);
    listen_for_hang_up(exchange);
    service->params.handle(exchange, service->params.context);
}

kvf_status http_service_open(struct event_base *events, const struct http_service_params *params,
                             struct http_service **opened)
{
    struct http_service *service = malloc(sizeof *service);
    if (!service) {
        return FAIL_NO_MEMORY();
    }
    *service = (struct http_service){
        .params = *params,
        .events = events,
        .idle_timeout = *TIMEVAL_OF_MS(params->idle_timeout_ms),
    };
    kvf_status status = http_open(events, params->address, &service->server);
    if (status != KVF_OK) {
        free(service);
        return status;
    }
    struct evhttp *http = http_evhttp(service->server);
    evhttp_del_cb(http, "/health");
    evhttp_set_gencb(http, on_request, service);
    evhttp_set_bevcb(http, make_stream, service);
    evhttp_set_allowed_methods(http, UINT16_MAX);
    evhttp_set_default_content_type(http, NULL);
    evhttp_set_max_body_size(http, (ev_ssize_t)MIN(params->max_body_bytes, EV_SSIZE_MAX));
    evhttp_set_timeout_tv(http, &service->idle_timeout);
    *opened = service;
    return KVF_OK;
}

struct http_url http_service_url(const struct http_service *service)
{
    return http_url(service->server);
}

size_t http_service_exchange_count(const struct http_service *service)
{
    return service->exchange_count;
}

void http_service_close(struct http_service *service)
{
    if (!service) {
        return;
    }
    http_close(service->server);
    for (struct lingerer *next, *each = LIST_FIRST(&service->lingerers); each; each = next) {
        next = LIST_NEXT(each, link);
        lingerer_free(each);
    }
    free(service);
}

struct evhttp_request *exchange_request(const struct exchange *exchange)
{
    return exchange->request;
}

void exchange_watch(struct exchange *exchange, struct exchange_watcher watcher)
{
    exchange->watcher = watcher;
}

void exchange_add_header(struct exchange *exchange, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

void exchange_reply(struct exchange *exchange, int status, const char *content_type,
                    const void *body, size_t body_bytes)
{
    struct evhttp_request *request = exchange->request;
    exchange->watcher = (struct exchange_watcher){0};
    exchange_add_header(exchange, "Content-Type", content_type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD &&
        evbuffer_add(evhttp_request_get_output_buffer(request), body, body_bytes) != 0) {
        status = HTTP_SERVUNAVAIL;
        body_bytes = 0;
    }
    char length[24]; // which evhttp would leave out for HEAD and CONNECT
    snprintf(length, sizeof length, "%zu", body_bytes);
    exchange_add_header(exchange, "Content-Length", length);
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

void exchange_begin(struct exchange *exchange, const char *content_type)
{
    exchange_add_header(exchange, "Content-Type", content_type);
    exchange_begin_as(exchange, HTTP_OK, NULL);
}

void exchange_begin_as(struct exchange *exchange, int status, const char *reason)
{
    // To HTTP/1.0 with keep-alive evhttp would announce an empty body. HTTP/1.1 needs no such word.
    struct evkeyvalq *asked = evhttp_request_get_input_headers(exchange->request);
    const char *wish = evhttp_find_header(asked, "Connection");
    if (wish && strcasecmp(wish, "close") != 0) {
        evhttp_remove_header(asked, "Connection");
    }
    evhttp_send_reply_start(exchange->request, status, reason);
}

static void on_sent(struct evhttp_connection *connection, void *argument)
{
    (void)connection;
    struct exchange *exchange = argument;
    if (exchange->watcher.on_sent) {
        exchange->watcher.on_sent(exchange->watcher.context);
    }
}

bool exchange_write(struct exchange *exchange, const void *bytes, size_t size_bytes)
{
    struct evbuffer *piece = evhttp_request_get_output_buffer(exchange->request);
    if (evbuffer_add(piece, bytes, size_bytes) != 0) {
        return false;
    }
    exchange->service->is_writing_piece = true; // which may look like an error page of evhttp's
    evhttp_send_reply_chunk_with_cb(exchange->request, piece, on_sent, exchange);
    exchange->service->is_writing_piece = false;
    return true;
}

size_t exchange_unsent_bytes(const struct exchange *exchange)
{
    struct bufferevent *stream = evhttp_connection_get_bufferevent(exchange->connection);
    return evbuffer_get_length(bufferevent_get_output(stream));
}

void exchange_end(struct exchange *exchange)
{
    exchange->watcher = (struct exchange_watcher){0};
    evhttp_send_reply_end(exchange->request);
}

static void close_connection(struct bufferevent *stream, void *connection)
{
    (void)stream;
    evhttp_connection_free(connection);
}

static void reset_connection(struct bufferevent *stream, void *connection)
{
    // This resets at once. SO_LINGER would come too late, after evhttp's shutdown().
    struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    (void)connect(bufferevent_getfd(stream), &nowhere, sizeof nowhere);
    evhttp_connection_free(connection);
}

void exchange_break_off(struct exchange *exchange)
{
    // Without chunks or a length, as for HTTP/1.0, a plain close would mean "complete".
    const struct evkeyvalq *sent = evhttp_request_get_output_headers(exchange->request);
    bool is_framed =
        evhttp_find_header(sent, "Transfer-Encoding") || evhttp_find_header(sent, "Content-Length");
    bufferevent_data_cb finish = is_framed ? close_connection : reset_connection;
    struct bufferevent *stream = evhttp_connection_get_bufferevent(exchange->connection);
    exchange->watcher = (struct exchange_watcher){0};
    if (exchange_unsent_bytes(exchange) == 0) {
        finish(stream, exchange->connection);
        return;
    }
    bufferevent_event_cb on_event = NULL;
    bufferevent_getcb(stream, NULL, NULL, &on_event, NULL);
    bufferevent_setcb(stream, NULL, finish, on_event, exchange->connection);
}
