// The processes of a tensor-parallel engine.
//
// Rank 0, the *leader*, is the server's process, and has the scheduler. It forks the *followers*,
// tells them what to run and to move, and watches them. They die with it, and it fails with them.
#ifndef KVFERRY_ENGINE_RANKS_RANKS_H
#define KVFERRY_ENGINE_RANKS_RANKS_H

#include "transport/collectives/collective.h"

struct ranks_params {
    uint32_t rank_count;
    uint32_t timeout_ms; // after which a follower that is frozen counts as dead
    bool shares_gpus;

    // Called once, from another thread of the leader, when ranks_check begins to fail.
    void (*on_failure)(void *context);
    void *context;
};

struct ranks;

// It returns in every rank, as fork does, so the process must have no other thread yet.
kvf_status ranks_start(const struct ranks_params *params, struct ranks **ranks);
uint32_t ranks_own(const struct ranks *ranks);
uint32_t ranks_count(const struct ranks *ranks);

// ---- All ranks call these in the same order, and each waits for the others ----

kvf_status ranks_find_least(struct ranks *ranks, uint64_t *value);

// The followers get the leader's bytes.
kvf_status ranks_share(struct ranks *ranks, void *bytes, size_t size_bytes);

// The collective lasts until ranks_close.
kvf_status ranks_open_collective(struct ranks *ranks, const struct collective_ops *ops,
                                 struct collective **collective);

// ---- Bytes between the leader and a follower ----

// One thread at a time sends on a channel, and one receives.
enum channel {
    CHANNEL_STEPS,
    CHANNEL_TRANSFERS,
    CHANNELS,
};

// From the leader to every follower. One that is dead is passed over: ranks_check tells of it.
void ranks_send(struct ranks *ranks, enum channel channel, const void *bytes, size_t size_bytes);

// From a follower to the leader: a few bytes, all or none. It does not wait.
bool ranks_try_to_answer(struct ranks *ranks, enum channel channel, const void *bytes,
                         size_t size_bytes);

// Whether a receive from that rank would begin within this time.
bool ranks_await(const struct ranks *ranks, enum channel channel, uint32_t rank,
                 uint64_t timeout_ns);

// False if that rank has gone.
bool ranks_receive(struct ranks *ranks, enum channel channel, uint32_t rank, void *bytes,
                   size_t size_bytes);

// ---- The end ----

// In the leader, from any thread: fails once a follower has ended, and says how.
kvf_status ranks_check(struct ranks *ranks);

// Ends a follower's process. With a failure, the leader gets kvf_last_error.
__attribute__((noreturn)) void ranks_leave(struct ranks *ranks, kvf_status status);

// The leader ends the followers, and then closes its device, and then closes this. Both take NULL.
void ranks_dismiss(struct ranks *ranks);
void ranks_close(struct ranks *ranks);

#endif
