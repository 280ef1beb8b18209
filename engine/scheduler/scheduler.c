#include "engine/scheduler/scheduler.h"

kvf_status scheduler_open(struct scheduler *scheduler, const struct scheduler_params *params)
{
    *scheduler = (struct scheduler){.params = *params};
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->active);
    return blocks_open(&scheduler->pool, params->block_count);
}

void scheduler_close(struct scheduler *scheduler)
{
    blocks_close(&scheduler->pool);
}

// ---- A sequence's states ----

static bool is_active(const struct sequence *sequence)
{
    return sequence->state != SEQUENCE_WAITING && sequence->state != SEQUENCE_ENDED;
}

static bool goes_before(const struct sequence *a, const struct sequence *b)
{
    return a->priority != b->priority ? a->priority < b->priority : a->arrival < b->arrival;
}

static void insert_by_rank(struct sequence_queue *queue, struct sequence *sequence)
{
    struct sequence *before = TAILQ_LAST(queue, sequence_queue);
    while (before && goes_before(sequence, before)) {
        before = TAILQ_PREV(before, sequence_queue, link);
    }
    if (before) {
        TAILQ_INSERT_AFTER(queue, before, sequence, link);
    } else {
        TAILQ_INSERT_HEAD(queue, sequence, link);
    }
}

static void enqueue(struct scheduler *scheduler, struct sequence *sequence,
                    enum sequence_state state)
{
    sequence->state = state;
    insert_by_rank(is_active(sequence) ? &scheduler->active : &scheduler->waiting, sequence);
    *(is_active(sequence) ? &scheduler->active_count : &scheduler->waiting_count) += 1;
}

static void dequeue(struct scheduler *scheduler, struct sequence *sequence)
{
    if (is_active(sequence)) {
        TAILQ_REMOVE(&scheduler->active, sequence, link);
        scheduler->active_count--;
        scheduler->leaving_count++;
    } else {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        scheduler->waiting_count--;
    }
}

// Whole chunks go as they fill. The rest goes at the prompt's end, for the same prompt to hit, and
// when the sequence leaves, for a conversation's next turn or its own return.
static void save_progress(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct scheduler_hooks *hooks = &scheduler->params.hooks;
    uint32_t end = sequence->computed_count;
    bool is_leaving = sequence->state == SEQUENCE_ENDED ||
                      (sequence->state == SEQUENCE_WAITING && sequence->step_count == 0);
    if (!is_leaving && end != sequence->prompt_count) {
        end -= end % scheduler->params.chunk_tokens;
    }
    if (is_leaving) {
        sequence->saved_count = MIN(sequence->saved_count, sequence->gap_token);
        sequence->gap_token = NO_GAP;
    }
    if (hooks->save && end > sequence->saved_count) {
        sequence->transfer_count += hooks->save(hooks->context, sequence, end);
        sequence->saved_count = end;
    }
}

// Follows every change to a sequence, which may be gone after it.
static void settle(struct scheduler *scheduler, struct sequence *sequence)
{
    save_progress(scheduler, sequence);
    if (is_active(sequence) || sequence->step_count > 0 || sequence->transfer_count > 0) {
        return;
    }
    scheduler->leaving_count -= sequence->block_count > 0;
    sequence_release(sequence, &scheduler->pool);
    if (sequence->state == SEQUENCE_ENDED) {
        scheduler->params.hooks.forget(scheduler->params.hooks.context, sequence);
    }
}

static void emit(struct scheduler *scheduler, struct sequence *sequence, const struct drawn *drawn,
                 enum finish finish)
{
    if (finish != FINISH_NONE) {
        dequeue(scheduler, sequence);
        sequence->state = SEQUENCE_ENDED;
    }
    scheduler->params.hooks.emit(scheduler->params.hooks.context, sequence, drawn, finish);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    ASSERT(divide_up(sequence->most_count, sequence->block_tokens) <= scheduler->pool.block_count);
    sequence->priority = scheduler->params.ignores_priority ? 0 : sequence->priority;
    sequence->arrival = scheduler->arrivals++;
    enqueue(scheduler, sequence, SEQUENCE_WAITING);
}

void scheduler_abort(struct scheduler *scheduler, struct sequence *sequence, enum finish finish)
{
    if (sequence->state != SEQUENCE_ENDED) {
        emit(scheduler, sequence, NULL, finish);
        settle(scheduler, sequence);
    }
}

void scheduler_abort_all(struct scheduler *scheduler, enum finish finish)
{
    while (!TAILQ_EMPTY(&scheduler->waiting)) {
        scheduler_abort(scheduler, TAILQ_FIRST(&scheduler->waiting), finish);
    }
    while (!TAILQ_EMPTY(&scheduler->active)) {
        scheduler_abort(scheduler, TAILQ_FIRST(&scheduler->active), finish);
    }
}

// ---- Admission and preemption ----

// Preempts the victim, if there is one, unless blocks are on their way back already. Returns
// whether anything has changed for the caller, who may ask again.
static bool make_room(struct scheduler *scheduler, struct sequence *victim)
{
    scheduler->is_starved |= scheduler->leaving_count > 0;
    if (!victim || scheduler->leaving_count > 0 ||
        (victim->state != SEQUENCE_RUNNING && !victim->is_held)) {
        return false;
    }
    scheduler->counts.preemptions++;
    dequeue(scheduler, victim);
    enqueue(scheduler, victim, SEQUENCE_WAITING);
    settle(scheduler, victim);
    return true;
}

// A sequence that is held waits for another engine, so it goes first whatever its rank.
static struct sequence *victim_for(const struct scheduler *scheduler, struct sequence *needy)
{
    struct sequence *each;
    TAILQ_FOREACH_REVERSE(each, &scheduler->active, sequence_queue, link)
    {
        if (each->is_held) {
            return each;
        }
    }
    return TAILQ_NEXT(needy, link) ? TAILQ_LAST(&scheduler->active, sequence_queue) : NULL;
}

// A spare block for each active sequence keeps a newcomer from being preempted at once.
static bool has_room(struct scheduler *scheduler, struct sequence *sequence)
{
    return scheduler->active_count < scheduler->params.max_sequences &&
           sequence_blocks_wanted(sequence, &scheduler->pool) + scheduler->active_count <=
               scheduler->pool.free_count;
}

// Asks the tiers for its KV, unless another sequence is loading the same. Returns its next state.
static enum sequence_state seek_kv(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct scheduler_hooks *hooks = &scheduler->params.hooks;
    struct sequence *other;
    TAILQ_FOREACH(other, &scheduler->active, link) {
        if (other->state == SEQUENCE_RESTORING && sequences_go_on_alike(sequence, other)) {
            return SEQUENCE_FOLLOWING;
        }
    }
    bool is_restoring = hooks->restore && hooks->restore(hooks->context, sequence);
    sequence->transfer_count += is_restoring;
    return is_restoring ? SEQUENCE_RESTORING : SEQUENCE_RUNNING;
}

static void activate(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->token_count == sequence->prompt_count) {
        sequence->cached = (struct cached_tokens){0};
    }
    sequence_share_prefix(sequence, &scheduler->pool);
    sequence_grow(sequence, &scheduler->pool, sequence->token_count);
    dequeue(scheduler, sequence);
    enqueue(scheduler, sequence, seek_kv(scheduler, sequence));
}

static void advance_followers(struct scheduler *scheduler)
{
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (sequence->state == SEQUENCE_FOLLOWING && !sequence->is_held) {
            sequence_share_prefix(sequence, &scheduler->pool);
            sequence->state = seek_kv(scheduler, sequence);
        }
    }
}

static struct sequence *next_to_admit(const struct scheduler *scheduler)
{
    struct sequence *sequence = TAILQ_FIRST(&scheduler->waiting);
    while (sequence && sequence->is_held) {
        sequence = TAILQ_NEXT(sequence, link);
    }
    return sequence;
}

void scheduler_admit(struct scheduler *scheduler)
{
    scheduler->is_starved = false;
    advance_followers(scheduler);
    for (struct sequence *next; (next = next_to_admit(scheduler));) {
        bool is_leaving = next->block_count > 0;
        if (!is_leaving && has_room(scheduler, next)) {
            activate(scheduler, next);
            continue;
        }
        struct sequence *worst = TAILQ_LAST(&scheduler->active, sequence_queue);
        bool may_preempt = worst && next->priority < worst->priority;
        bool lacks_place = scheduler->active_count == scheduler->params.max_sequences;
        if ((lacks_place && !may_preempt) || !make_room(scheduler, may_preempt ? worst : NULL)) {
            return;
        }
    }
}

void scheduler_restored(struct scheduler *scheduler, struct sequence *sequence,
                        struct restored restored)
{
    uint32_t loaded = restored.end_token - MIN(restored.end_token, sequence->planned_count);
    if (sequence->token_count == sequence->prompt_count) {
        sequence->cached.ram += loaded - restored.disk_count - restored.peer_count;
        sequence->cached.disk += restored.disk_count;
        sequence->cached.peer += restored.peer_count;
    } else {
        scheduler->counts.resumed_tokens += loaded;
    }
    sequence->planned_count += loaded;
    sequence->saved_count = restored.held_count;
    sequence_publish(sequence, &scheduler->pool);
    if (sequence->state == SEQUENCE_RESTORING) {
        sequence->state = restored.expects_more ? SEQUENCE_FOLLOWING : SEQUENCE_RUNNING;
    }
    sequence->transfer_count--;
    settle(scheduler, sequence);
}

void scheduler_saved(struct scheduler *scheduler, struct sequence *sequence, uint32_t first_token,
                     kvf_status status)
{
    if (status != KVF_OK && status != KVF_PURGED && is_active(sequence)) {
        sequence->gap_token = MIN(sequence->gap_token, first_token);
    }
    sequence->transfer_count--;
    settle(scheduler, sequence);
}

// ---- Steps ----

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

static void add_work(struct scheduler *scheduler, struct schedule *step, struct sequence *sequence,
                     uint32_t row_count, uint32_t draw_count)
{
    step->works[step->work_count++] = (struct work){
        .sequence = sequence,
        .first_token = sequence->planned_count,
        .row_count = row_count,
        .first_draw = step->draw_count,
        .draw_count = draw_count,
        .input_draw = sequence->awaited_draw,
    };
    sequence->awaited_draw = draw_count > 0 ? (int32_t)step->draw_count : NO_DRAW;
    sequence->planned_count += row_count;
    sequence->step_count++;
    step->row_count += row_count;
    step->draw_count += draw_count;
    sequence_publish(sequence, &scheduler->pool);
}

static void plan_decode(struct scheduler *scheduler, struct schedule *step,
                        struct sequence *sequence)
{
    uint32_t end = sequence->planned_count + 1;
    while (sequence_grow(sequence, &scheduler->pool, end) < end) {
        if (!make_room(scheduler, victim_for(scheduler, sequence))) {
            return;
        }
    }
    // Drafts take neither the last rows nor the last blocks, which the others may need.
    uint32_t rows_left = scheduler->params.max_rows - step->row_count;
    uint32_t spare_rows = rows_left - MIN(rows_left, scheduler->active_count);
    uint32_t most = MIN(scheduler->params.max_drafts, spare_rows);
    uint32_t drafts = 0;
    if (most > 0 && !sequence_has_penalties(sequence) &&
        scheduler->pool.free_count >= scheduler->active_count) {
        drafts =
            sequence_grow(sequence, &scheduler->pool, end + sequence_draft(sequence, most)) - end;
    }
    add_work(scheduler, step, sequence, 1 + drafts, 1 + drafts);
}

// Another sequence may have got further into the same prompt since this one was admitted.
static void plan_prefill(struct scheduler *scheduler, struct schedule *step,
                         struct sequence *sequence)
{
    sequence_share_prefix(sequence, &scheduler->pool);
    uint32_t wanted = rows_wanted(sequence);
    uint32_t row_count = MIN(wanted, scheduler->params.max_rows - step->row_count);
    add_work(scheduler, step, sequence, row_count, row_count == wanted);
}

static bool is_prefilling(const struct sequence *sequence)
{
    return sequence->planned_count + 1 < sequence->token_count;
}

// Such prefills slow down an engine that is meant only to decode, and they come in crowds.
static bool is_recomputing(const struct sequence *sequence)
{
    return sequence->is_handed_over && sequence->token_count == sequence->prompt_count &&
           sequence->token_count - sequence->planned_count > sequence->block_tokens;
}

void scheduler_plan(struct scheduler *scheduler, struct schedule *step)
{
    *step = (struct schedule){.works = step->works};
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (rows_wanted(sequence) == 1 && step->row_count < scheduler->params.max_rows) {
            plan_decode(scheduler, step, sequence);
        }
    }
    uint32_t recomputes = 0;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (sequence->state == SEQUENCE_RUNNING && is_prefilling(sequence) &&
            step->row_count < scheduler->params.max_rows &&
            (!is_recomputing(sequence) || recomputes++ < scheduler->params.max_recomputes)) {
            plan_prefill(scheduler, step, sequence);
        }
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
    if (sequence->token_count == sequence->prompt_count) {
        count_prompt(&scheduler->counts, sequence);
    }
    uint32_t taken = 0;
    for (bool goes_on = true; goes_on; taken++) {
        bool was_guessed = taken + 1 < work->draw_count &&
                           sequence->tokens[sequence->token_count] == drawn[taken].token;
        enum finish finish = sequence_append(sequence, drawn[taken].token);
        emit(scheduler, sequence, &drawn[taken], finish);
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
        if (drawn && work->draw_count == 0) {
            sequence->computed_count = work->first_token + work->row_count;
        } else if (drawn && sequence->state != SEQUENCE_ENDED) {
            take_draws(scheduler, work, drawn + work->first_draw);
        }
        settle(scheduler, sequence);
    }
}
