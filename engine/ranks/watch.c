// Notices a follower that is dead or frozen, and frees the leader from waiting for it.
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"
#include "engine/ranks/state.h"

enum {
    LAST_RESORT_MS = 90 * 1000, // for the leader to end by itself, leases and disk included
};

// Looks are counted rather than time, so that to freeze all ranks at once does no harm.
struct pulse {
    uint32_t beat_count;
    uint32_t silent_looks;
};

static int beat_gap_ms(const struct ranks *ranks)
{
    return (int)MAX(ranks->params.timeout_ms / BEATS_IN_A_TIMEOUT, 1);
}

static void *beat(void *argument)
{
    struct ranks *ranks = argument;
    while (true) {
        ranks->vitals[ranks->own].beat_count++;
        poll(NULL, 0, beat_gap_ms(ranks));
    }
    return NULL;
}

kvf_status beat_for_leader(struct ranks *ranks)
{
    pthread_t thread;
    return thread_start(&thread, "kvf-beat", beat, ranks);
}

// Returns the first rank to close its socket, or to be silent for the whole timeout.
static uint32_t await_casualty(const struct ranks *ranks, bool *is_frozen)
{
    struct pollfd watched[MAX_RANKS];
    struct pulse pulses[MAX_RANKS] = {0};
    for (uint32_t rank = 0; rank < ranks->params.rank_count; rank++) {
        watched[rank] = (struct pollfd){ranks->sockets[rank][CHANNEL_STEPS], POLLRDHUP, 0};
    }
    while (true) {
        poll(watched, ranks->params.rank_count, beat_gap_ms(ranks));
        for (uint32_t rank = 1; rank < ranks->params.rank_count; rank++) {
            struct pulse *pulse = &pulses[rank];
            uint32_t beat_count = ranks->vitals[rank].beat_count;
            *pulse = (struct pulse){beat_count,
                                    beat_count == pulse->beat_count ? pulse->silent_looks + 1 : 0};
            *is_frozen = watched[rank].revents == 0;
            if (!*is_frozen || pulse->silent_looks >= BEATS_IN_A_TIMEOUT) {
                return rank;
            }
        }
    }
}

// It leaves the process to be reaped by ranks_dismiss, so that its id stays its own.
static void describe_end(struct ranks *ranks, uint32_t rank, bool is_frozen)
{
    char *text = ranks->failure;
    size_t at = (size_t)snprintf(text, sizeof ranks->failure, "rank %u (process %d) ", rank,
                                 ranks->processes[rank]);
    size_t room = sizeof ranks->failure - at;
    siginfo_t end = {0};
    if (is_frozen) {
        snprintf(text + at, room, "was frozen for %u ms (--rank-timeout-ms)",
                 ranks->params.timeout_ms);
    } else if (*ranks->vitals[rank].last_words) {
        snprintf(text + at, room, "failed: %s", ranks->vitals[rank].last_words);
    } else if (waitid(P_PID, (id_t)ranks->processes[rank], &end, WEXITED | WNOWAIT) == 0 &&
               end.si_code != CLD_EXITED) {
        snprintf(text + at, room, "was ended by signal %d (%s)", end.si_status,
                 strsignal(end.si_status));
    } else {
        snprintf(text + at, room, "exited with %d", end.si_status);
    }
}

void interrupt_collective(const struct ranks *ranks)
{
    if (ranks->collective) {
        ranks->collective_ops->interrupt(ranks->collective);
    }
}

// The failure is set before the collective is interrupted, so no step that it spoils is trusted.
static void fail_all(struct ranks *ranks, uint32_t rank, bool is_frozen)
{
    describe_end(ranks, rank, is_frozen);
    ranks->has_failed = true;
    for (uint32_t other = 1; other < ranks->params.rank_count; other++) {
        kill(ranks->processes[other], SIGKILL);
    }
    interrupt_collective(ranks);
    pthread_cond_broadcast(&ranks->changed);
    ranks->params.on_failure(ranks->params.context);
}

// Nothing can interrupt NCCL while it connects, so the leader may be stuck for good.
static void *watch(void *argument)
{
    struct ranks *ranks = argument;
    bool is_frozen = false;
    uint32_t rank = await_casualty(ranks, &is_frozen);
    pthread_mutex_lock(&ranks->lock);
    if (!ranks->is_dismissing) {
        fail_all(ranks, rank, is_frozen);
    }
    uint64_t deadline_ns = deadline_after_ms(LAST_RESORT_MS);
    while (ranks->has_failed && !ranks->is_closing) {
        if (!condition_wait_until(&ranks->changed, &ranks->lock, deadline_ns)) {
            LOG_ERROR("%s, and the engine is stuck: exiting", ranks->failure);
            _exit(EXIT_FAILURE);
        }
    }
    pthread_mutex_unlock(&ranks->lock);
    return NULL;
}

kvf_status watch_followers(struct ranks *ranks)
{
    TRY(thread_start(&ranks->watcher, "kvf-ranks", watch, ranks));
    ranks->has_watcher = true;
    return KVF_OK;
}

kvf_status ranks_check(struct ranks *ranks)
{
    return ranks->has_failed ? FAIL(KVF_DEVICE_ERROR, "%s", ranks->failure) : KVF_OK;
}

kvf_status await_failure(struct ranks *ranks)
{
    pthread_mutex_lock(&ranks->lock);
    while (!ranks->has_failed) {
        pthread_cond_wait(&ranks->changed, &ranks->lock);
    }
    pthread_mutex_unlock(&ranks->lock);
    return ranks_check(ranks);
}
