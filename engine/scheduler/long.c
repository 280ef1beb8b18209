// The sequence that is longer than the pool, of which one is active at a time.
//
// It takes what blocks are free, and when it or another needs more, it *spills*: it gives up its
// oldest chunks that the tiers have confirmed, and its steps stream those from then on. Such a step
// may lose its keys, so like one that overlaps a load, nothing builds on it before it is complete.
#include "engine/scheduler/states.h"

enum {
    MOST_LOSSES = 3 // in a row, without getting further
};

bool long_is_due(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->token_count > scheduler->resident_tokens;
}

// The tiers may have dropped its first chunks, which nothing held there.
void long_begin(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->is_long = true;
    sequence->saved_count = 0;
    scheduler->long_sequence = sequence;
}

// Up to where it could spill now.
static uint32_t spillable_end(const struct sequence *sequence)
{
    if (sequence->state != SEQUENCE_RUNNING || sequence->step_count > 0) {
        return sequence->far_count;
    }
    uint32_t end = MIN(MIN(sequence->saved_count, sequence->planned_count),
                       MIN(sequence->gap_token, sequence_first_saving(sequence)));
    return MAX((uint32_t)round_down(end, sequence->shape->chunk_tokens), sequence->far_count);
}

bool long_spill(struct scheduler *scheduler)
{
    struct sequence *sequence = scheduler->long_sequence;
    if (!sequence || spillable_end(sequence) == sequence->far_count) {
        return false;
    }
    sequence_spill(sequence, &scheduler->pool, sequence->far_count + sequence->shape->chunk_tokens);
    return true;
}

bool long_will_spill(const struct scheduler *scheduler)
{
    const struct sequence *sequence = scheduler->long_sequence;
    return sequence && sequence->state == SEQUENCE_RUNNING &&
           sequence->planned_count >= sequence->far_count + sequence->shape->chunk_tokens;
}

// Newcomers leave it enough for a whole step, or else half of the pool.
static uint32_t floor_blocks(const struct scheduler *scheduler)
{
    const struct cache_shape *shape = scheduler->params.shape;
    uint32_t least = shape_least_blocks(shape);
    uint32_t step = scheduler->params.max_long_rows / shape->block_tokens * shape->table_count;
    return MAX(least, MIN(least + step, scheduler->pool.block_count / 2));
}

bool long_excludes(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct cache_shape *shape = scheduler->params.shape;
    uint32_t kept = MIN(floor_blocks(scheduler) + shape->table_count, scheduler->pool.block_count);
    return long_is_due(scheduler, sequence) ||
           sequence->token_count > shape_resident_tokens(shape, scheduler->pool.block_count - kept);
}

bool long_leaves_room(struct scheduler *scheduler, uint32_t block_count)
{
    const struct sequence *sequence = scheduler->long_sequence;
    const struct block_pool *pool = &scheduler->pool;
    uint32_t spillable = sequence_count_spillable(sequence, spillable_end(sequence));
    uint32_t kept = sequence_count_blocks(sequence) - spillable;
    uint32_t owed = floor_blocks(scheduler) - MIN(floor_blocks(scheduler), kept);
    if (block_count + owed > pool->free_count + spillable) {
        return false;
    }
    while (pool->free_count < block_count && long_spill(scheduler)) {
    }
    return pool->free_count >= block_count;
}

// Every step streams all the keys, so rather than take a short one it waits for its saves.
static uint32_t take_blocks(struct scheduler *scheduler, struct sequence *sequence, uint32_t end)
{
    uint32_t first = sequence->planned_count;
    uint32_t fitting;
    do {
        fitting = sequence_grow(sequence, &scheduler->pool, first, end, 0);
    } while (fitting < end && long_spill(scheduler));
    if (fitting < end && sequence->transfer_count > 0) {
        return first;
    }
    return fitting > first ? fitting : first + scheduler_find_block(scheduler, sequence);
}

void long_plan(struct scheduler *scheduler, struct schedule *step)
{
    struct sequence *sequence = scheduler->long_sequence;
    const struct scheduler_params *params = &scheduler->params;
    if (!sequence || sequence->state != SEQUENCE_RUNNING || sequence->step_count > 0 ||
        step->row_count == params->max_rows) {
        return;
    }
    uint32_t first = sequence->planned_count;
    uint32_t most_rows = MIN(params->max_long_rows, params->max_rows - step->row_count);
    uint32_t end = take_blocks(scheduler, sequence, MIN(sequence->token_count, first + most_rows));
    if (end == first) {
        return;
    }
    uint32_t drafts = first + 1 == sequence->token_count
                          ? scheduler_draft(scheduler, step, sequence, most_rows - 1)
                          : 0;
    schedule_list(step, sequence, first, end - first + drafts,
                  (end == sequence->token_count) + drafts);
    step->streaming = sequence;
    scheduler->counts.streamed_tokens += sequence->far_count;
}

void long_lose(struct scheduler *scheduler, struct sequence *sequence)
{
    bool got_further = sequence->planned_count > sequence->lost_at;
    sequence->loss_count = got_further ? 1 : sequence->loss_count + 1;
    sequence->lost_at = MAX(sequence->lost_at, sequence->planned_count);
    scheduler->counts.lost_streams++;
    if (sequence->state != SEQUENCE_RUNNING) {
        return;
    }
    if (sequence->loss_count >= MOST_LOSSES) {
        scheduler_emit(scheduler, sequence, NULL, FINISH_LOST);
    } else {
        scheduler_send_back(scheduler, sequence);
    }
}
