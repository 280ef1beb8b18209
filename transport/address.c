#include "transport/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

enum {
    MAX_HOST_BYTES = TRANSPORT_ADDRESS_BYTES - sizeof "[]:65535",
    MAX_QUERIES = 256 // a name server that is down keeps each of their threads for a while
};

struct query {
    struct address_text address;
    int fd;
};

static atomic_int query_count;

kvf_status address_split(const char *address, struct address_text *host, uint16_t *port)
{
    const char *colon = strrchr(address, ':');
    uint64_t number = 0;
    if (parse_count(colon ? colon + 1 : address, &number) != KVF_OK || number > UINT16_MAX ||
        (colon && colon - address > MAX_HOST_BYTES)) {
        return FAIL(KVF_INVALID, "'%s' is not HOST:PORT with a port up to 65535", address);
    }
    *port = (uint16_t)number;
    *host = (struct address_text){"127.0.0.1"};
    if (colon && colon > address) {
        int brackets = *address == '[' && colon[-1] == ']';
        snprintf(host->text, sizeof host->text, "%.*s", (int)(colon - address) - 2 * brackets,
                 address + brackets);
    }
    return KVF_OK;
}

struct address_text address_join(const char *host, uint16_t port)
{
    struct address_text address;
    snprintf(address.text, sizeof address.text, strchr(host, ':') ? "[%.*s]:%u" : "%.*s:%u",
             (int)MAX_HOST_BYTES, host, port);
    return address;
}

kvf_status address_resolve(const char *address, bool may_wait, struct resolved *resolved)
{
    *resolved = (struct resolved){0};
    struct address_text host;
    uint16_t port = 0;
    TRY(address_split(address, &host, &port));
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = may_wait ? 0 : AI_NUMERICHOST};
    struct addrinfo *found = NULL;
    int error = getaddrinfo(host.text, NULL, &hints, &found);
    if (error != 0) {
        return may_wait
                   ? FAIL(KVF_INVALID, "cannot resolve '%s': %s", host.text, gai_strerror(error))
                   : KVF_PENDING;
    }
    for (struct addrinfo *at = found; at && resolved->count < MAX_RESOLVED; at = at->ai_next) {
        union socket_address *item = &resolved->items[resolved->count++];
        memcpy(item, at->ai_addr, MIN(at->ai_addrlen, sizeof *item));
        item->v4.sin_port = htons(port); // it lies at the same place for IPv6
    }
    freeaddrinfo(found);
    return KVF_OK;
}

static void *answer_query(void *argument)
{
    struct query *query = argument;
    struct resolved resolved;
    if (address_resolve(query->address.text, true, &resolved) != KVF_OK) {
        snprintf(resolved.problem, sizeof resolved.problem, "%s", kvf_last_error());
    }
    int fd = query->fd;
    free(query);
    send(fd, &resolved, sizeof resolved, MSG_NOSIGNAL);
    close_fd(&fd);
    query_count--;
    return NULL;
}

static kvf_status start_query(const char *address, int fd)
{
    struct query *query = calloc(1, sizeof *query);
    if (!query) {
        return FAIL_NO_MEMORY();
    }
    snprintf(query->address.text, sizeof query->address.text, "%s", address);
    query->fd = fd;
    pthread_t thread;
    kvf_status status = query_count++ < MAX_QUERIES
                            ? thread_start(&thread, "kvf-resolve", answer_query, query)
                            : FAIL(KVF_BUSY, "%d names are waiting for DNS already", MAX_QUERIES);
    if (status != KVF_OK) {
        query_count--;
        free(query);
        return status;
    }
    pthread_detach(thread);
    return KVF_OK;
}

kvf_status address_resolve_later(const char *address, int *fd)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot make a socket: %s", error_text(errno));
    }
    *fd = private_fd(ends[0]);
    kvf_status status = start_query(address, private_fd(ends[1]));
    if (status != KVF_OK) {
        close_fd(fd);
        close_fd(&ends[1]);
    }
    return status;
}

struct address_text address_host(const union socket_address *address)
{
    struct address_text host = {""};
    getnameinfo(&address->any, sizeof *address, host.text, sizeof host.text, NULL, 0,
                NI_NUMERICHOST);
    return host;
}

bool address_is_loopback(const union socket_address *address)
{
    if (address->any.sa_family == AF_INET) {
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool address_is_wildcard(const union socket_address *address)
{
    if (address->any.sa_family == AF_INET) {
        return address->v4.sin_addr.s_addr == INADDR_ANY;
    }
    return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}
