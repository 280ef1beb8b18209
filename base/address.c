#include "base/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"

enum {
    MAX_HOST_BYTES = KVF_NODE_BYTES - sizeof "[]:65535"
};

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
        item->v4.sin_port = htons(port);
    }
    freeaddrinfo(found);
    return KVF_OK;
}

kvf_status address_listen(const char *name, union socket_address *address, int *fd)
{
    int on = 1;
    *fd = private_fd(socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(*fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(*fd, &address->any, sizeof *address) != 0 || listen(*fd, SOMAXCONN) != 0 ||
        getsockname(*fd, &address->any, &(socklen_t){sizeof *address}) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot listen on %s: %s", name, error_text(errno));
    }
    return KVF_OK;
}

struct address_text address_host(const union socket_address *address)
{
    struct address_text host = {""};
    getnameinfo(&address->any, sizeof *address, host.text, sizeof host.text, NULL, 0,
                NI_NUMERICHOST);
    return host;
}

uint16_t address_port(const union socket_address *address)
{
    return ntohs(address->v4.sin_port);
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
