// Starts and ends the processes.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "engine/ranks/state.h"

static size_t shared_bytes(const struct ranks *ranks)
{
    return ranks->params.rank_count * (MEETING_BYTES_A_RANK + sizeof(struct vitals));
}

// All ranks are on this machine. NCCL refuses two on one card, unless it takes them to be on
// different machines.
static void prepare_nccl(const struct ranks *ranks)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", false);
    if (ranks->params.shares_gpus) {
        char host[32];
        snprintf(host, sizeof host, "kvferry-rank-%u", ranks->own);
        setenv("NCCL_HOSTID", host, true);
        setenv("NCCL_IB_DISABLE", "1", true);
    }
}

// A terminal or a supervisor may signal the whole group, and the leader needs its followers until
// it has drained.
static void become_follower(struct ranks *ranks, uint32_t rank, pid_t leader, int ends[CHANNELS][2])
{
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != leader) {
        _exit(EXIT_FAILURE);
    }
    char name[sizeof "kvferry-rank" + 10];
    snprintf(name, sizeof name, "kvferry-rank%u", rank);
    prctl(PR_SET_NAME, name);
    ranks->own = rank;
    memset(ranks->sockets, -1, sizeof ranks->sockets);
    for (size_t channel = 0; channel < CHANNELS; channel++) {
        ranks->sockets[0][channel] = ends[channel][1];
    }
}

static kvf_status fork_follower(struct ranks *ranks, uint32_t rank)
{
    int ends[CHANNELS][2];
    memset(ends, -1, sizeof ends);
    bool has_sockets = true;
    for (size_t channel = 0; channel < CHANNELS && has_sockets; channel++) {
        has_sockets = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends[channel]) == 0;
        ranks->sockets[rank][channel] = private_fd(ends[channel][0]);
    }
    pid_t leader = getpid();
    pid_t process = has_sockets ? fork() : -1;
    if (process == 0) {
        become_follower(ranks, rank, leader, ends);
        return KVF_OK;
    }
    kvf_status status =
        process > 0 ? KVF_OK
                    : FAIL(KVF_IO_ERROR, "cannot start rank %u: %s", rank, error_text(errno));
    ranks->processes[rank] = MAX(process, 0);
    for (size_t channel = 0; channel < CHANNELS; channel++) {
        close_fd(&ends[channel][1]);
    }
    return status;
}

static kvf_status start_all(struct ranks *ranks)
{
    uint32_t count = ranks->params.rank_count;
    void *shared =
        mmap(NULL, shared_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    TRY(shared != MAP_FAILED ? KVF_OK : FAIL_NO_MEMORY());
    ranks->meeting = shared;
    ranks->vitals = (void *)((char *)shared + (size_t)count * MEETING_BYTES_A_RANK);
    signal(SIGCHLD, SIG_DFL); // if it were ignored, a follower's id could pass to a stranger
    for (uint32_t rank = 1; rank < count && ranks->own == 0; rank++) {
        TRY(fork_follower(ranks, rank));
    }
    prepare_nccl(ranks);
    return ranks->own == 0 ? watch_followers(ranks) : beat_for_leader(ranks);
}

kvf_status ranks_start(const struct ranks_params *params, struct ranks **started)
{
    struct ranks *ranks = malloc(sizeof *ranks);
    TRY(ranks ? KVF_OK : FAIL_NO_MEMORY());
    *ranks = (struct ranks){
        .params = *params,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    memset(ranks->sockets, -1, sizeof ranks->sockets);
    kvf_status status = params->rank_count > 1 ? start_all(ranks) : KVF_OK;
    if (status != KVF_OK && ranks->own > 0) {
        ranks_leave(ranks, status);
    } else if (status != KVF_OK) {
        ranks_close(ranks);
        return status;
    }
    *started = ranks;
    return KVF_OK;
}

uint32_t ranks_own(const struct ranks *ranks)
{
    return ranks->own;
}

uint32_t ranks_count(const struct ranks *ranks)
{
    return ranks->params.rank_count;
}

kvf_status ranks_open_collective(struct ranks *ranks, const struct collective_ops *ops,
                                 struct collective **collective)
{
    struct collective_params params = {ranks->own, ranks->params.rank_count, ranks->meeting};
    const char *failure = ops->open(&params, collective);
    if (failure) {
        return FAIL(KVF_DEVICE_ERROR, "cannot connect the ranks: %s", failure);
    }
    pthread_mutex_lock(&ranks->lock);
    ranks->collective_ops = ops;
    ranks->collective = *collective;
    pthread_mutex_unlock(&ranks->lock);
    return ranks_check(ranks);
}

void ranks_leave(struct ranks *ranks, kvf_status status)
{
    if (status != KVF_OK) {
        snprintf(ranks->vitals[ranks->own].last_words, FAILURE_BYTES, "%s", kvf_last_error());
    }
    _exit(status == KVF_OK ? EXIT_SUCCESS : EXIT_FAILURE);
}

// A follower keeps nothing that is worth an orderly end.
void ranks_dismiss(struct ranks *ranks)
{
    if (!ranks) {
        return;
    }
    pthread_mutex_lock(&ranks->lock);
    ranks->is_dismissing = true;
    interrupt_collective(ranks);
    pthread_mutex_unlock(&ranks->lock);
    for (uint32_t rank = 1; rank < ranks->params.rank_count; rank++) {
        if (ranks->processes[rank] > 0) {
            kill(ranks->processes[rank], SIGKILL);
        }
    }
    for (uint32_t rank = 1; rank < ranks->params.rank_count; rank++) {
        while (ranks->processes[rank] > 0 && waitpid(ranks->processes[rank], NULL, 0) < 0 &&
               errno == EINTR) {
        }
        ranks->processes[rank] = 0;
    }
}

void ranks_close(struct ranks *ranks)
{
    if (!ranks) {
        return;
    }
    ranks_dismiss(ranks);
    if (ranks->collective) {
        ranks->collective_ops->close(ranks->collective);
    }
    if (ranks->has_watcher) {
        pthread_mutex_lock(&ranks->lock);
        ranks->is_closing = true;
        pthread_cond_broadcast(&ranks->changed);
        pthread_mutex_unlock(&ranks->lock);
        pthread_join(ranks->watcher, NULL);
    }
    for (uint32_t rank = 1; rank < ranks->params.rank_count; rank++) {
        for (size_t channel = 0; channel < CHANNELS; channel++) {
            close_fd(&ranks->sockets[rank][channel]);
        }
    }
    if (ranks->meeting) {
        munmap(ranks->meeting, shared_bytes(ranks));
    }
    free(ranks);
}
