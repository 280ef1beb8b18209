// Plans steps, and takes their results.
#include "engine/scheduler/states.h"

bool scheduler_is_idle(const struct scheduler *scheduler)
{
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (sequence->state == SEQUENCE_RUNNING) {
            return false;
        }
    }
    return true;
}

bool scheduler_can_plan(const struct scheduler *scheduler)
{
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (sequence->awaited_draw != NO_DRAW &&
            (scheduler->params.max_drafts > 0 || sequence_has_penalties(sequence))) {
            return false;
        }
    }
    return true;
}

// The token that a step in flight is drawing counts, unless it will be the last.
static uint32_t rows_wanted(const struct sequence *sequence)
{
    bool awaits_input =
        sequence->awaited_draw != NO_DRAW && sequence->token_count + 1 < sequence->most_count;
    return sequence->state == SEQUENCE_RUNNING
               ? sequence->token_count + awaits_input - sequence->planned_count
               : 0;
}

void schedule_list(struct schedule *step, struct sequence *sequence, uint32_t first_token,
                   uint32_t row_count, uint32_t draw_count)
{
    step->works[step->work_count++] = (struct work){
        .sequence = sequence,
        .first_token = first_token,
        .row_count = row_count,
        .first_draw = step->draw_count,
        .draw_count = draw_count,
        .input_draw = sequence->awaited_draw,
    };
    sequence->step_count++;
    step->row_count += row_count;
    step->draw_count += draw_count;
}

static void add_work(struct scheduler *scheduler, struct schedule *step, struct sequence *sequence,
                     uint32_t row_count, uint32_t draw_count)
{
    schedule_list(step, sequence, sequence->planned_count, row_count, draw_count);
    sequence->awaited_draw = draw_count > 0 ? (int32_t)(step->draw_count - draw_count) : NO_DRAW;
    sequence->planned_count += row_count;
    sequence_publish(sequence, &scheduler->pool);
}

// Drafts take neither the last rows nor the last blocks, which the others may need.
uint32_t scheduler_draft(struct scheduler *scheduler, const struct schedule *step,
                         struct sequence *sequence, uint32_t most)
{
    uint32_t rows_left = scheduler->params.max_rows - step->row_count;
    uint32_t spare_rows = rows_left - MIN(rows_left, scheduler->active_count);
    most = MIN(most, MIN(scheduler->params.max_drafts, spare_rows));
    if (most == 0 || sequence_has_penalties(sequence)) {
        return 0;
    }
    uint32_t first = sequence->planned_count + 1;
    uint32_t end = first + sequence_draft(sequence, most);
    return sequence_grow(sequence, &scheduler->pool, first, end,
                         scheduler_spare_blocks(scheduler)) -
           first;
}

// One that outgrows the pool waits for its token, and is then long.
static void plan_decode(struct scheduler *scheduler, struct schedule *step,
                        struct sequence *sequence)
{
    if (sequence->planned_count < scheduler->resident_tokens &&
        scheduler_find_block(scheduler, sequence)) {
        uint32_t drafts = scheduler_draft(scheduler, step, sequence, UINT32_MAX);
        add_work(scheduler, step, sequence, 1 + drafts, 1 + drafts);
    }
}

// How many of those rows it has blocks for. Only sliding tables can lack any.
static uint32_t rows_that_fit(struct scheduler *scheduler, const struct schedule *step,
                              struct sequence *sequence, uint32_t first_token, uint32_t row_count)
{
    uint32_t end = first_token + MIN(row_count, scheduler->params.max_rows - step->row_count);
    uint32_t spare_count = scheduler_spare_blocks(scheduler) - sequence->shape->table_count;
    return sequence_grow(sequence, &scheduler->pool, first_token, end, spare_count) - first_token;
}

// Another sequence may have got further into the same prompt since this one was admitted.
static void plan_prefill(struct scheduler *scheduler, struct schedule *step,
                         struct sequence *sequence)
{
    struct coming *coming = &sequence->coming;
    if (coming->stage == COMING_ARRIVED && sequence->planned_count == coming->first_token) {
        sequence->planned_count = coming->end_token;
        coming->stage = COMING_NONE;
    }
    if (sequence_may_be_overtaken(sequence, &scheduler->pool)) {
        sequence_share_prefix(sequence, &scheduler->pool);
    }
    uint32_t wanted = rows_wanted(sequence);
    uint32_t allowed =
        coming->stage == COMING_NONE ? wanted : coming->first_token - sequence->planned_count;
    if (allowed == 0 || !scheduler_find_block(scheduler, sequence)) {
        return;
    }
    uint32_t row_count = rows_that_fit(scheduler, step, sequence, sequence->planned_count, allowed);
    add_work(scheduler, step, sequence, row_count, row_count == wanted);
}

// Nothing else may build on this work before it has completed, so the sequence does not move on.
static void plan_overlap(struct scheduler *scheduler, struct schedule *step,
                         struct sequence *sequence)
{
    uint32_t wanted = sequence->token_count - sequence->coming.end_token;
    uint32_t row_count =
        rows_that_fit(scheduler, step, sequence, sequence->coming.end_token, wanted);
    if (row_count == 0) {
        return;
    }
    schedule_list(step, sequence, sequence->coming.end_token, row_count, row_count == wanted);
    sequence->coming.stage = COMING_IN_STEP;
    step->overlapping = sequence;
    scheduler->counts.overlapping_steps++;
}

static bool is_prefilling(const struct sequence *sequence)
{
    return sequence->planned_count + 1 < sequence->token_count;
}

// Such prefills slow down an engine that is meant only to decode, and they come in crowds.
static bool is_recomputing(const struct sequence *sequence)
{
    return sequence->is_handed_over && sequence_has_only_prompt(sequence) &&
           sequence->token_count - sequence->planned_count > sequence->shape->block_tokens;
}

static void promote_the_overgrown(struct scheduler *scheduler)
{
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->active), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (sequence->is_long || !long_is_due(scheduler, sequence)) {
            continue;
        }
        if (scheduler->long_sequence) {
            scheduler_send_back(scheduler, sequence);
        } else {
            long_begin(scheduler, sequence);
        }
        scheduler_settle(scheduler, sequence);
    }
}

static void plan_prefills(struct scheduler *scheduler, struct schedule *step)
{
    uint32_t recomputes = 0;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->active);
         sequence && step->row_count < scheduler->params.max_rows;
         sequence = TAILQ_NEXT(sequence, link)) {
        if (sequence->coming.stage == COMING_LAYERS && !step->overlapping) {
            plan_overlap(scheduler, step, sequence);
        } else if (sequence->state == SEQUENCE_RUNNING && !sequence->is_long &&
                   is_prefilling(sequence) &&
                   (!is_recomputing(sequence) || recomputes++ < scheduler->params.max_recomputes)) {
            plan_prefill(scheduler, step, sequence);
        }
    }
}

void scheduler_plan(struct scheduler *scheduler, struct schedule *step)
{
    *step = (struct schedule){.works = step->works};
    promote_the_overgrown(scheduler);
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (rows_wanted(sequence) == 1 && !sequence->is_long &&
            step->row_count < scheduler->params.max_rows) {
            plan_decode(scheduler, step, sequence);
        }
    }
    if (!scheduler->long_yields) {
        long_plan(scheduler, step);
    }
    plan_prefills(scheduler, step);
    if (scheduler->long_yields && step->work_count == 0) {
        long_plan(scheduler, step);
    }
    scheduler->counts.steps += step->work_count > 0;
    scheduler->counts.rows += step->row_count;
}

static void count_prompt(struct scheduler_counts *counts, const struct sequence *sequence)
{
    counts->prompt_tokens += sequence->prompt_count;
    counts->device_tokens += sequence->cached.device;
    counts->ram_tokens += sequence->cached.ram;
    counts->disk_tokens += sequence->cached.disk;
    counts->peer_tokens += sequence->cached.peer;
}

// A draft stands if the draw before it gave the same token, so drafts never change an answer.
static void take_draws(struct scheduler *scheduler, const struct work *work,
                       const struct drawn *drawn)
{
    struct sequence *sequence = work->sequence;
    if (sequence_has_only_prompt(sequence)) {
        count_prompt(&scheduler->counts, sequence);
    }
    uint32_t taken = 0;
    for (bool goes_on = true; goes_on; taken++) {
        bool was_guessed = taken + 1 < work->draw_count &&
                           sequence->tokens[sequence->token_count] == drawn[taken].token;
        enum finish finish = sequence_append(sequence, drawn[taken].token);
        scheduler_emit(scheduler, sequence, &drawn[taken], finish);
        goes_on = was_guessed && finish == FINISH_NONE;
    }
    sequence->planned_count -= work->draw_count - taken;
    sequence->computed_count = sequence->token_count - 1;
    sequence_publish(sequence, &scheduler->pool);
    scheduler->counts.generated_tokens += taken;
    scheduler->counts.drafted_tokens += work->draw_count - 1;
    scheduler->counts.accepted_tokens += taken - 1;
}

void scheduler_complete(struct scheduler *scheduler, const struct schedule *step,
                        const struct drawn *drawn)
{
    for (const struct work *work = step->works; work < step->works + step->work_count; work++) {
        struct sequence *sequence = work->sequence;
        if (--sequence->step_count == 0) {
            sequence->awaited_draw = NO_DRAW;
        }
        bool stands = drawn != NULL;
        if (sequence == step->overlapping) {
            ASSERT(sequence->coming.stage == COMING_NONE);
            stands &= sequence->planned_count == work->first_token;
            sequence->planned_count += stands ? work->row_count : 0;
        }
        if (sequence == step->streaming && step->lost_keys) {
            stands = false;
            long_lose(scheduler, sequence);
        } else if (sequence == step->streaming && stands) {
            sequence->planned_count += work->row_count;
        }
        if (stands && work->draw_count == 0) {
            sequence->computed_count = work->first_token + work->row_count;
        } else if (stands && sequence->state != SEQUENCE_ENDED) {
            take_draws(scheduler, work, drawn + work->first_draw);
        }
        scheduler_settle(scheduler, sequence);
    }
}
