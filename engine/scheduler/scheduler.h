// Decides what each step computes. It knows no model, device, store, clock or thread.
//
// A round is scheduler_admit and then scheduler_plan. One step may be in flight meanwhile, and
// steps complete in the order in which they were planned.
#ifndef KVFERRY_ENGINE_SCHEDULER_SCHEDULER_H
#define KVFERRY_ENGINE_SCHEDULER_SCHEDULER_H

#include "engine/scheduler/placement.h"

// None of these may call the scheduler. Without tiers, `restore` and `save` are NULL; each returns
// whether it began, and is then answered once, when nothing can touch the blocks any more.
struct scheduler_hooks {
    void *context;

    // Fills the blocks from planned_count on, short of the last token: see scheduler_restored.
    bool (*restore)(void *context, struct sequence *sequence);

    // Keeps the KV from saved_count up to `end_token`: see scheduler_saved.
    bool (*save)(void *context, struct sequence *sequence, uint32_t end_token);

    // A token, or the end, or both.
    void (*emit)(void *context, struct sequence *sequence, const struct drawn *drawn,
                 enum finish finish);

    // The scheduler is done with an ended sequence.
    void (*forget)(void *context, struct sequence *sequence);
};

struct scheduler_params {
    const struct cache_shape *shape;
    uint32_t block_count;
    uint32_t max_sequences;
    uint32_t max_rows;
    uint32_t max_long_rows;  // of a sequence that is longer than the pool
    uint32_t max_drafts;     // for a sequence in a step
    uint32_t max_recomputes; // of prompts that were handed over without their KV, at a time
    bool ignores_priority;
    struct scheduler_hooks hooks;
};

// One sequence's share of a step. Its last `draw_count` rows are each followed by a draw.
struct work {
    struct sequence *sequence;
    uint32_t first_token;
    uint32_t row_count;
    uint32_t first_draw;
    uint32_t draw_count;
    int32_t input_draw; // of the step before, which gives its one token; or NO_DRAW
};

struct schedule {
    struct work *works; // the caller's, with room for max_sequences
    uint32_t work_count;
    uint32_t row_count;
    uint32_t draw_count;

    // Its load is still going, so each layer must wait for it. Call scheduler_restored when the
    // step is over, and then scheduler_complete.
    struct sequence *overlapping;

    // It is longer than the pool, and its first far_count keys must be streamed to each full layer.
    // Set `lost_keys` before scheduler_complete if any did not come.
    struct sequence *streaming;
    bool lost_keys;
};

struct scheduler_counts {
    uint64_t steps;
    uint64_t rows;
    uint64_t prompt_tokens;
    uint64_t device_tokens;
    uint64_t ram_tokens;
    uint64_t disk_tokens;
    uint64_t peer_tokens;
    uint64_t generated_tokens;
    uint64_t drafted_tokens;
    uint64_t accepted_tokens;
    uint64_t preemptions;
    uint64_t resumed_tokens; // restored from the tiers after a preemption
    uint64_t overlapping_steps;
    uint64_t streamed_tokens; // over all steps
    uint64_t lost_streams;
};

TAILQ_HEAD(sequence_queue, sequence);

struct scheduler {
    struct scheduler_params params;
    struct block_pool pool;
    struct sequence_queue waiting; // both best first
    struct sequence_queue active;
    uint32_t waiting_count;
    uint32_t active_count;
    uint32_t leaving_count;         // preempted or ended, and still holding blocks
    bool is_starved;                // this round, a sequence waited for blocks that saves may hold
    uint32_t resident_tokens;       // a sequence with more is long
    struct sequence *long_sequence; // the active one, or NULL
    bool long_yields; // the caller sets it: its slow steps run only if there is no other work
    uint64_t arrivals;
    struct scheduler_counts counts;
};

kvf_status scheduler_open(struct scheduler *scheduler, const struct scheduler_params *params);
void scheduler_close(struct scheduler *scheduler);

// All the tokens that it may come to have must fit in the pool, unless there are tiers and the pool
// has shape_least_blocks.
void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);

// Does nothing to one that has ended.
void scheduler_abort(struct scheduler *scheduler, struct sequence *sequence, enum finish finish);
void scheduler_abort_all(struct scheduler *scheduler, enum finish finish);

// Gives blocks to waiting sequences, and asks the tiers for their KV.
void scheduler_admit(struct scheduler *scheduler);

// False while the result of the step in flight is needed to plan the next.
bool scheduler_can_plan(const struct scheduler *scheduler);

// A step that has any work must be run.
void scheduler_plan(struct scheduler *scheduler, struct schedule *step);

// `drawn` is NULL if the step failed, and then no later step may succeed.
void scheduler_complete(struct scheduler *scheduler, const struct schedule *step,
                        const struct drawn *drawn);

// Whether no sequence has anything to compute.
bool scheduler_is_idle(const struct scheduler *scheduler);

// Before any load into a RESTORING sequence that has gaps. It must bring all up to `end_token` or
// count as nothing, and begins at planned_count or far_count, whichever is later. Fails for lack of
// blocks.
bool scheduler_place_load(struct scheduler *scheduler, struct sequence *sequence,
                          uint32_t end_token);

// Of a sequence that is RESTORING and not long. Its load brings all up to `end_token`, or nothing,
// layer by layer.
void scheduler_expect_layers(struct sequence *sequence, uint32_t end_token);

// Likewise, if it has no gaps. Its load brings only those tokens, which begin with a block, and it
// computes the ones before meanwhile.
void scheduler_expect_back(struct sequence *sequence, uint32_t first_token, uint32_t end_token);

struct restored {
    uint32_t end_token;  // the load has brought KV up to here, if that is past where it began
    uint32_t disk_count; // of the tokens that were loaded
    uint32_t peer_count; // likewise
    uint32_t held_count; // tokens that the tiers need not be offered
    bool expects_more;   // so `restore` is called again, once the sequence is not held
};

void scheduler_restored(struct scheduler *scheduler, struct sequence *sequence,
                        struct restored restored);

// A gap would end every hit, so what failed is offered once more when the sequence leaves, and by a
// long one at once. Not so what a purge overtook.
void scheduler_saved(struct scheduler *scheduler, struct sequence *sequence, uint32_t first_token,
                     kvf_status status);

#endif
