// What the files of this folder share.
#ifndef KVFERRY_ENGINE_RANKS_STATE_H
#define KVFERRY_ENGINE_RANKS_STATE_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "engine/ranks/ranks.h"

enum {
    FAILURE_BYTES = 512,
    BEATS_IN_A_TIMEOUT = 8,
};

// In memory that all ranks share.
struct vitals {
    atomic_uint beat_count;
    char last_words[FAILURE_BYTES];
};

struct ranks {
    // Fixed once all have started.
    struct ranks_params params;
    uint32_t own;
    pid_t processes[MAX_RANKS];       // of the followers, until they are dismissed
    int sockets[MAX_RANKS][CHANNELS]; // to each other rank that this one talks to, or -1
    void *meeting;                    // for the collective; the vitals lie behind it
    struct vitals *vitals;

    // The leader's.
    pthread_t watcher;
    bool has_watcher;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const struct collective_ops *collective_ops;
    struct collective *collective;
    bool is_dismissing;
    bool is_closing;
    atomic_bool has_failed;
    char failure[FAILURE_BYTES + 64]; // fixed once it has failed
};

// ---- watch.c ----

kvf_status watch_followers(struct ranks *ranks);
kvf_status beat_for_leader(struct ranks *ranks);

// For when a follower's socket has closed: waits for the watcher to say why.
kvf_status await_failure(struct ranks *ranks);

// Needs the lock.
void interrupt_collective(const struct ranks *ranks);

#endif
