// One job's tokens, and the blocks that hold their KV.
#ifndef KVFERRY_ENGINE_SCHEDULER_SEQUENCE_H
#define KVFERRY_ENGINE_SCHEDULER_SEQUENCE_H

#include "engine/engine.h"
#include "engine/scheduler/blocks.h"
#include "engine/scheduler/shape.h"

enum sequence_state {
    SEQUENCE_WAITING,   // new or preempted
    SEQUENCE_FOLLOWING, // has its blocks, and waits for KV that is on its way
    SEQUENCE_RESTORING, // has its blocks, and the tiers are filling them
    SEQUENCE_RUNNING,
    SEQUENCE_ENDED,
};

// How a sequence computes beside its own load.
enum coming_stage {
    COMING_NONE,
    COMING_LAYERS,  // RESTORING: a step may go on from the load's end, awaiting each layer
    COMING_IN_STEP, // one does, and what it computes stands only if the load succeeds
    COMING_BACK,    // RUNNING: it computes up to the load's start
    COMING_ARRIVED, // and from there skips to the end, since the load is over
};

struct coming {
    enum coming_stage stage;
    uint32_t first_token;
    uint32_t end_token;
};

#define NO_GAP UINT32_MAX

enum {
    NO_DRAW = -1
};

struct sequence {
    // Fixed when it is made.
    struct sampling sampling;
    struct token_bias *biases;
    uint32_t bias_count;
    uint32_t *stop_tokens;
    uint32_t stop_token_count;
    uint32_t prompt_count;
    uint32_t least_count; // of tokens, the prompt's included, before a stop token may come
    uint32_t most_count;
    const struct cache_shape *shape;
    uint32_t table_entries;
    int32_t priority;
    bool is_handed_over; // its prompt was for another engine to compute

    TAILQ_ENTRY(sequence) link;
    enum sequence_state state;
    bool is_held; // by the tiers, which set this: it stays WAITING or FOLLOWING
    uint64_t arrival;
    uint32_t *tokens; // drafts lie behind them
    uint32_t token_count;
    int32_t awaited_draw; // in the step in flight, of its next token

    uint32_t planned_count;  // tokens with KV once the steps in flight are over
    uint32_t computed_count; // tokens with KV now
    uint32_t saved_count;    // tokens that the tiers have, or were offered
    uint32_t gap_token;      // where the first save that failed began
    struct coming coming;
    struct cached_tokens cached;

    bool is_long;       // than the pool
    uint32_t far_count; // tokens whose KV in full tables only the tiers have
    uint32_t lost_at;   // the furthest that it had got when a step lost those
    uint32_t loss_count;

    int32_t *blocks;      // see sequence_table
    uint32_t block_count; // entries in each table; 0 unless it is active or leaving
    uint32_t first_blocks[MAX_BLOCK_TABLES]; // no table has a block before these
    uint32_t published_count;                // of its blocks
    kvf_digest *keys;                        // the chain's root, and then one for each full block
    uint32_t key_count;

    // Its blocks stay its own while any of these can touch them.
    uint32_t step_count;
    uint32_t transfer_count;
    uint32_t *save_counts; // for each chunk, the saves in flight that begin in it
};

// `eos` joins the stop tokens, unless the job ignores it. Free it whatever is returned.
kvf_status sequence_init(struct sequence *sequence, const struct job_params *params,
                         const uint32_t *eos, uint32_t eos_count, const struct cache_shape *shape);
void sequence_free(struct sequence *sequence);

// It will share blocks only with sequences of the same era. Call it before any is looked for.
void sequence_set_era(struct sequence *sequence, uint64_t era);

// Whether a draw depends on which tokens came before, so that they must be known to plan it.
bool sequence_has_penalties(const struct sequence *sequence);

// Adds a token, and says whether that ends the sequence.
enum finish sequence_append(struct sequence *sequence, uint32_t token);

// Guesses up to `most` next tokens from what followed the same words before, and returns how many.
uint32_t sequence_draft(struct sequence *sequence, uint32_t most);

static inline int32_t *sequence_table(const struct sequence *sequence, uint32_t table)
{
    return sequence->blocks + (size_t)table * sequence->table_entries;
}

static inline bool sequence_has_only_prompt(const struct sequence *sequence)
{
    return sequence->token_count == sequence->prompt_count;
}

// The first token that a save in flight may read, or UINT32_MAX.
uint32_t sequence_first_saving(const struct sequence *sequence);

#endif
