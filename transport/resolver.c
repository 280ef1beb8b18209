#include "transport/resolver.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"

enum {
    MAX_QUERIES = 256 // a name server that is down keeps each of their threads for a while
};

struct query {
    struct address_text address;
    int fd;
};

static atomic_int query_count;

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
