// A transfer that every rank makes for its own heads. It has succeeded only as far as all have.
#ifndef KVFERRY_ENGINE_TIERS_JOINT_H
#define KVFERRY_ENGINE_TIERS_JOINT_H

#include <pthread.h>

#include "engine/ranks/ranks.h"
#include "engine/scheduler/sequence.h"
#include "engine/tiers/pages.h"

// How often transfers are polled while there is nothing else to wait for.
#define TRANSFER_POLL_NS 100000

// On CHANNEL_TRANSFERS, followed by the tokens, the tables and the salt with its NUL.
struct order {
    uint64_t id;
    bool cancels; // the order of that id, and has nothing more
    struct move move;
    uint32_t token_count;
    uint32_t block_count; // in each table
    uint32_t salt_bytes;
};

// A follower's answer, once its pages are released.
struct outcome {
    uint64_t id;
    kvf_status status;
    uint32_t done_token;
};

// Starts as {0}.
struct joint {
    LIST_ENTRY(joint) link;
    kvf_op *op; // the leader's own; NULL unless it has started
    struct outcome outcome;
    uint32_t awaited_count; // of followers
    bool is_cancelled;
};

// The leader's. Two threads start transfers; only the engine's does the rest.
struct joints {
    struct ranks *ranks;
    const struct rank_pages *own;
    pthread_mutex_t lock; // guards the channel and what follows
    LIST_HEAD(, joint) awaited;
    uint64_t last_id;
};

// `prompt` has the sequence's tokens under this salt.
kvf_status joint_start(struct joints *joints, struct joint *joint, struct move move,
                       const struct sequence *sequence, kvf_prompt *prompt, const char *salt);
void joint_cancel(struct joints *joints, struct joint *joint);

// Takes in the followers' answers.
void joints_listen(struct joints *joints);

// Once no rank can touch the pages any more, it completes `outcome` and returns true. Then free
// `op`.
bool joint_finish(struct joint *joint);

// In a follower: starts a thread that carries out the leader's orders until the process ends.
kvf_status follow_transfers(struct ranks *ranks, const struct tiers_params *params,
                            const struct model *model);

// For a follower's step, which awaits the layers of the load that has this id, unless it is 0.
struct layer_gate follower_gate(uint64_t *load_id);

// The follower's pages, once it follows transfers.
const struct rank_pages *follower_pages(void);

#endif
