#include "base/http.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <event2/buffer.h>
#include <event2/listener.h>

#include "base/address.h"
#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"

enum {
    MAX_REQUEST_BYTES = 16 * 1024,
    IDLE_TIMEOUT_SECONDS = 60,
    ACCEPT_PAUSE_US = 200 * 1000
};

struct http_server {
    struct evhttp *http;
    struct evconnlistener *listener; // `http` frees it
    struct event *knocked;
    struct event *pause_over;
    union socket_address address;
    int fd;
};

static kvf_status listen_on(struct http_server *server, const char *address)
{
    struct resolved resolved;
    TRY(address_resolve(address, true, &resolved));
    server->address = resolved.items[0];
    return address_listen(address, &server->address, &server->fd);
}

static void answer_health(struct evhttp_request *request, void *context)
{
    (void)context;
    http_reply(request, "text/plain", "ok\n", strlen("ok\n"));
}

// Without a free descriptor the socket stays readable, so the listener must pause.
static void on_accept_error(struct evconnlistener *listener, void *http)
{
    (void)http;
    LOG_WARNING("cannot accept an HTTP client: %s", error_text(errno));
    evconnlistener_disable(listener);
}

// evhttp keeps the listener's one argument for itself, so on_accept_error cannot reach our timer.
// Instead the timer runs after any client has come, whether or not it could be accepted.
static void on_knock(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct http_server *server = argument;
    event_add(server->pause_over, &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

static void on_pause_over(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct http_server *server = argument;
    evconnlistener_enable(server->listener);
    event_add(server->knocked, NULL);
}

static kvf_status start_serving(struct http_server *server, struct event_base *events)
{
    server->http = evhttp_new(events);
    struct evconnlistener *listener =
        server->http ? evconnlistener_new(events, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, server->fd)
                     : NULL;
    if (!listener) {
        return FAIL_NO_MEMORY();
    }
    if (!evhttp_bind_listener(server->http, listener)) {
        evconnlistener_free(listener);
        return FAIL_NO_MEMORY();
    }
    server->listener = listener;
    server->knocked = event_new(events, server->fd, EV_READ, on_knock, server);
    server->pause_over = evtimer_new(events, on_pause_over, server);
    if (!server->knocked || !server->pause_over || event_add(server->knocked, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    evconnlistener_set_error_cb(listener, on_accept_error);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(server->http, MAX_REQUEST_BYTES);
    evhttp_set_max_body_size(server->http, MAX_REQUEST_BYTES);
    evhttp_set_timeout(server->http, IDLE_TIMEOUT_SECONDS);
    return http_route(server, "/health", answer_health, NULL);
}

kvf_status http_open(struct event_base *events, const char *address, struct http_server **server)
{
    struct http_server *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return FAIL_NO_MEMORY();
    }
    opened->fd = -1;
    kvf_status status = listen_on(opened, address);
    if (status == KVF_OK) {
        status = start_serving(opened, events);
    }
    if (status != KVF_OK) {
        http_close(opened);
        return status;
    }
    *server = opened;
    return KVF_OK;
}

kvf_status http_route(struct http_server *server, const char *path,
                      void (*handle)(struct evhttp_request *, void *), void *context)
{
    return evhttp_set_cb(server->http, path, handle, context) == 0 ? KVF_OK : FAIL_NO_MEMORY();
}

uint16_t http_port(const struct http_server *server)
{
    return address_port(&server->address);
}

struct http_url http_url(const struct http_server *server)
{
    struct address_text address =
        address_join(address_host(&server->address).text, http_port(server));
    struct http_url url;
    snprintf(url.text, sizeof url.text, "http://%s", address.text);
    return url;
}

struct evhttp *http_evhttp(const struct http_server *server)
{
    return server->http;
}

void http_reply(struct evhttp_request *request, const char *content_type, const void *body,
                size_t body_bytes)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
        evbuffer_add(evhttp_request_get_output_buffer(request), body, body_bytes);
    }
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

void http_close(struct http_server *server)
{
    if (!server) {
        return;
    }
    if (server->knocked) {
        event_free(server->knocked);
    }
    if (server->pause_over) {
        event_free(server->pause_over);
    }
    if (server->http) {
        evhttp_free(server->http);
    }
    close_fd(&server->fd);
    free(server);
}
