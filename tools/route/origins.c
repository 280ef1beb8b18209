#include "tools/route/origins.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <event2/http.h>

#include "base/status.h"

enum {
    HTTP_PORT = 80
};

static kvf_status fill(const char *url, const struct evhttp_uri *uri, struct origin *origin)
{
    const char *scheme = uri ? evhttp_uri_get_scheme(uri) : NULL;
    const char *host = uri ? evhttp_uri_get_host(uri) : NULL;
    if (strchr(url, '@')) { // not quoted, since it may hold a password
        return FAIL(KVF_INVALID, "a URL has a user: clients' Authorization headers are passed on");
    }
    if (!scheme || strcasecmp(scheme, "http") != 0 || !host || !*host ||
        strlen(host) >= sizeof origin->host || evhttp_uri_get_port(uri) == 0) {
        return FAIL(KVF_INVALID, "'%s' is not http://HOST:PORT", url);
    }
    const char *path = evhttp_uri_get_path(uri);
    if ((*path && strcmp(path, "/") != 0) || strpbrk(url, "?#")) {
        return FAIL(KVF_INVALID, "'%s' must end after the port: a request keeps its own path", url);
    }
    int port = evhttp_uri_get_port(uri);
    int brackets = *host == '[';
    origin->port = port < 0 ? HTTP_PORT : (uint16_t)port;
    snprintf(origin->host, sizeof origin->host, "%.*s", (int)strlen(host) - 2 * brackets,
             host + brackets);
    snprintf(origin->authority, sizeof origin->authority, "%s:%u", host, origin->port);
    origin->is_numeric = brackets || inet_pton(AF_INET, host, &(struct in_addr){0}) == 1;
    return KVF_OK;
}

static kvf_status add(const char *url, struct buffer *origins)
{
    struct origin origin = {0};
    struct evhttp_uri *uri = evhttp_uri_parse(url);
    kvf_status status = fill(url, uri, &origin);
    if (uri) {
        evhttp_uri_free(uri);
    }
    TRY(status);
    const struct origin *earlier = origins->data;
    for (size_t i = 0; i < BUFFER_COUNT(*origins, struct origin); i++) {
        if (strcasecmp(earlier[i].authority, origin.authority) == 0) {
            return FAIL(KVF_INVALID, "'%s' is named twice", url);
        }
    }
    BUFFER_PUSH(origins, origin);
    return origins->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

kvf_status origins_read(const char *list, struct buffer *origins)
{
    char *copy = strdup(list);
    if (!copy) {
        return FAIL_NO_MEMORY();
    }
    kvf_status status = KVF_OK;
    char *rest = NULL;
    for (char *url = strtok_r(copy, ", \n", &rest); url && status == KVF_OK;
         url = strtok_r(NULL, ", \n", &rest)) {
        status = add(url, origins);
    }
    free(copy);
    TRY(status);
    return origins->size > 0 ? KVF_OK : FAIL(KVF_INVALID, "it names no URL");
}
