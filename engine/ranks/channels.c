// Bytes between the leader and its followers, over a socket for each channel.
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/status.h"
#include "engine/ranks/state.h"

static void send_whole(int fd, const char *bytes, size_t size_bytes)
{
    for (size_t done = 0; done < size_bytes;) {
        ssize_t sent = send(fd, bytes + done, size_bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) {
            return;
        }
        done += (size_t)MAX(sent, 0);
    }
}

void ranks_send(struct ranks *ranks, enum channel channel, const void *bytes, size_t size_bytes)
{
    for (uint32_t rank = 1; rank < ranks->params.rank_count; rank++) {
        send_whole(ranks->sockets[rank][channel], bytes, size_bytes);
    }
}

bool ranks_try_to_answer(struct ranks *ranks, enum channel channel, const void *bytes,
                         size_t size_bytes)
{
    ssize_t sent = send(ranks->sockets[0][channel], bytes, size_bytes, MSG_NOSIGNAL | MSG_DONTWAIT);
    ASSERT(sent < 0 || (size_t)sent == size_bytes);
    return sent >= 0;
}

bool ranks_await(const struct ranks *ranks, enum channel channel, uint32_t rank,
                 uint64_t timeout_ns)
{
    struct pollfd watched = {ranks->sockets[rank][channel], POLLIN, 0};
    struct timespec timeout = {(time_t)(timeout_ns / NS_PER_SECOND),
                               (long)(timeout_ns % NS_PER_SECOND)};
    return ppoll(&watched, 1, &timeout, NULL) > 0;
}

bool ranks_receive(struct ranks *ranks, enum channel channel, uint32_t rank, void *bytes,
                   size_t size_bytes)
{
    for (size_t done = 0; done < size_bytes;) {
        ssize_t got = recv(ranks->sockets[rank][channel], (char *)bytes + done, size_bytes - done,
                           MSG_WAITALL);
        if (got == 0 || (got < 0 && errno != EINTR)) {
            return false;
        }
        done += (size_t)MAX(got, 0);
    }
    return true;
}

kvf_status ranks_share(struct ranks *ranks, void *bytes, size_t size_bytes)
{
    if (ranks->own == 0) {
        ranks_send(ranks, CHANNEL_STEPS, bytes, size_bytes);
        return KVF_OK;
    }
    return ranks_receive(ranks, CHANNEL_STEPS, 0, bytes, size_bytes)
               ? KVF_OK
               : FAIL(KVF_UNAVAILABLE, "the leader has gone");
}

kvf_status ranks_find_least(struct ranks *ranks, uint64_t *value)
{
    if (ranks->own > 0) {
        send_whole(ranks->sockets[0][CHANNEL_STEPS], (const char *)value, sizeof *value);
    }
    for (uint32_t rank = 1; rank < ranks->params.rank_count && ranks->own == 0; rank++) {
        uint64_t theirs = 0;
        TRY(ranks_receive(ranks, CHANNEL_STEPS, rank, &theirs, sizeof theirs)
                ? KVF_OK
                : await_failure(ranks));
        *value = MIN(*value, theirs);
    }
    return ranks_share(ranks, value, sizeof *value);
}
