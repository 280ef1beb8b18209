// getaddrinfo cannot be cancelled, so each call gets a detached thread that shares nothing with the
// loop but a socket pair. The result is one message, which is lost if the loop has lost interest.
#include "tools/route/lookup.h"

#include <errno.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"

// The thread's.
struct question {
    char host[NI_MAXHOST];
    uint16_t port;
    int fd;
};

struct lookup {
    struct event *answered;
    lookup_callback *on_done;
    void *context;
    int fd;
};

static void resolve(const struct question *question, struct lookup_result *result)
{
    struct addrinfo *found = NULL;
    int error =
        getaddrinfo(question->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error != 0) {
        snprintf(result->error, sizeof result->error, "%s",
                 error == EAI_SYSTEM ? error_text(errno) : gai_strerror(error));
        return;
    }
    for (const struct addrinfo *each = found; each && result->count < MAX_ADDRESSES;
         each = each->ai_next) {
        char number[INET6_ADDRSTRLEN + IF_NAMESIZE];
        if (getnameinfo(each->ai_addr, each->ai_addrlen, number, sizeof number, NULL, 0,
                        NI_NUMERICHOST) == 0) {
            struct address *address = &result->addresses[result->count++];
            snprintf(address->text, sizeof address->text,
                     each->ai_family == AF_INET6 ? "[%s]:%u" : "%s:%u", number, question->port);
        }
    }
    freeaddrinfo(found);
}

static void *ask(void *argument)
{
    struct question *question = argument;
    struct lookup_result result = {0};
    resolve(question, &result);
    send(question->fd, &result, sizeof result, MSG_NOSIGNAL);
    close_fd(&question->fd);
    free(question);
    return NULL;
}

static void on_answer(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct lookup *lookup = argument;
    struct lookup_result result;
    if (recv(fd, &result, sizeof result, MSG_DONTWAIT) != (ssize_t)sizeof result) {
        result = (struct lookup_result){.error = "the resolver's answer was lost"};
    }
    lookup->on_done(lookup->context, &result);
}

static kvf_status start(struct event_base *events, struct lookup *lookup, struct question *question)
{
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, fds) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot make a socket pair: %s", error_text(errno));
    }
    lookup->fd = fds[0];
    question->fd = fds[1];
    lookup->answered = event_new(events, lookup->fd, EV_READ, on_answer, lookup);
    if (!lookup->answered || event_add(lookup->answered, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    pthread_t thread;
    TRY(thread_start(&thread, "kvf-lookup", ask, question));
    pthread_detach(thread);
    return KVF_OK;
}

kvf_status lookup_open(struct event_base *events, const char *host, uint16_t port,
                       lookup_callback *on_done, void *context, struct lookup **opened)
{
    struct lookup *lookup = malloc(sizeof *lookup);
    struct question *question = malloc(sizeof *question);
    if (!lookup || !question) {
        free(lookup);
        free(question);
        return FAIL_NO_MEMORY();
    }
    *lookup = (struct lookup){.on_done = on_done, .context = context, .fd = -1};
    *question = (struct question){.port = port, .fd = -1};
    snprintf(question->host, sizeof question->host, "%s", host);
    kvf_status status = start(events, lookup, question);
    if (status != KVF_OK) {
        close_fd(&question->fd);
        free(question);
        lookup_close(lookup);
        return status;
    }
    *opened = lookup;
    return KVF_OK;
}

void lookup_close(struct lookup *lookup)
{
    if (!lookup) {
        return;
    }
    if (lookup->answered) {
        event_free(lookup->answered);
    }
    close_fd(&lookup->fd);
    free(lookup);
}
