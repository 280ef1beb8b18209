// HTTP serving, on libevent.
#ifndef KVFERRY_BASE_HTTP_H
#define KVFERRY_BASE_HTTP_H

#include <event2/event.h>
#include <event2/http.h>

#include "kvferry.h"

struct http_server;

// `address` is HOST:PORT, [IPV6]:PORT, or just PORT for 127.0.0.1. It answers GET /health.
kvf_status http_open(struct event_base *events, const char *address, struct http_server **server);
kvf_status http_route(struct http_server *server, const char *path,
                      void (*handle)(struct evhttp_request *, void *), void *context);

// The port that it listens on, which the kernel chose if the address said 0.
uint16_t http_port(const struct http_server *server);

struct http_url {
    char text[sizeof "http://" + KVF_NODE_BYTES];
};

// "http://HOST:PORT", in numbers.
struct http_url http_url(const struct http_server *server);

// For base/http_service.c. It is freed with the server.
struct evhttp *http_evhttp(const struct http_server *server);

void http_reply(struct evhttp_request *request, const char *content_type, const void *body,
                size_t body_bytes);
void http_close(struct http_server *server);

#endif
