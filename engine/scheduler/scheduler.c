// The sequences' states: admission, preemption, and what the tiers restore and save.
#include "engine/scheduler/states.h"

kvf_status scheduler_open(struct scheduler *scheduler, const struct scheduler_params *params)
{
    *scheduler = (struct scheduler){.params = *params,
                                    .resident_tokens =
                                        shape_resident_tokens(params->shape, params->block_count)};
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
        if (scheduler->long_sequence == sequence) {
            scheduler->long_sequence = NULL;
        }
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
        end -= end % sequence->shape->chunk_tokens;
    }
    if (is_leaving || sequence->is_long) {
        sequence->saved_count =
            MAX(MIN(sequence->saved_count, sequence->gap_token), sequence->far_count);
        sequence->gap_token = NO_GAP;
    }
    if (!hooks->save || end <= sequence->saved_count) {
        return;
    }
    if (hooks->save(hooks->context, sequence, end)) {
        sequence->transfer_count++;
        sequence->save_counts[sequence->saved_count / sequence->shape->chunk_tokens]++;
    }
    sequence->saved_count = end;
}

void scheduler_settle(struct scheduler *scheduler, struct sequence *sequence)
{
    save_progress(scheduler, sequence);
    if (is_active(sequence)) {
        sequence_slide(sequence, &scheduler->pool);
    }
    if (is_active(sequence) || sequence->step_count > 0 || sequence->transfer_count > 0) {
        return;
    }
    scheduler->leaving_count -= sequence->block_count > 0;
    sequence_release(sequence, &scheduler->pool);
    if (sequence->state == SEQUENCE_ENDED) {
        scheduler->params.hooks.forget(scheduler->params.hooks.context, sequence);
    }
}

void scheduler_emit(struct scheduler *scheduler, struct sequence *sequence,
                    const struct drawn *drawn, enum finish finish)
{
    if (finish != FINISH_NONE) {
        dequeue(scheduler, sequence);
        sequence->state = SEQUENCE_ENDED;
    }
    scheduler->params.hooks.emit(scheduler->params.hooks.context, sequence, drawn, finish);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct scheduler_params *params = &scheduler->params;
    ASSERT(sequence->most_count <= scheduler->resident_tokens ||
           (params->hooks.save && params->block_count >= shape_least_blocks(params->shape)));
    sequence->priority = params->ignores_priority ? 0 : sequence->priority;
    sequence->arrival = scheduler->arrivals++;
    sequence->is_long = long_is_due(scheduler, sequence);
    enqueue(scheduler, sequence, SEQUENCE_WAITING);
}

void scheduler_abort(struct scheduler *scheduler, struct sequence *sequence, enum finish finish)
{
    if (sequence->state != SEQUENCE_ENDED) {
        scheduler_emit(scheduler, sequence, NULL, finish);
        scheduler_settle(scheduler, sequence);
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

void scheduler_send_back(struct scheduler *scheduler, struct sequence *sequence)
{
    dequeue(scheduler, sequence);
    enqueue(scheduler, sequence, SEQUENCE_WAITING);
}

static bool any_lags(const struct scheduler *scheduler)
{
    const struct sequence *each = TAILQ_FIRST(&scheduler->active);
    while (each && !sequence_lags(each)) {
        each = TAILQ_NEXT(each, link);
    }
    return each != NULL;
}

// Preempts the victim, if there is one, unless blocks are on their way back already. Returns
// whether anything has changed for the caller, who may ask again.
static bool make_room(struct scheduler *scheduler, struct sequence *victim)
{
    scheduler->is_starved |= scheduler->leaving_count > 0 || any_lags(scheduler);
    if (!victim || scheduler->leaving_count > 0 ||
        (victim->state != SEQUENCE_RUNNING && !victim->is_held)) {
        return false;
    }
    scheduler->counts.preemptions++;
    scheduler_send_back(scheduler, victim);
    scheduler_settle(scheduler, victim);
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

bool scheduler_find_block(struct scheduler *scheduler, struct sequence *needy)
{
    uint32_t token = needy->planned_count;
    while (sequence_grow(needy, &scheduler->pool, token, token + 1, 0) == token) {
        if (long_spill(scheduler)) {
            continue;
        }
        bool are_coming = long_will_spill(scheduler) || any_lags(scheduler);
        if (!make_room(scheduler, are_coming ? NULL : victim_for(scheduler, needy))) {
            return false;
        }
    }
    return true;
}

uint32_t scheduler_spare_blocks(const struct scheduler *scheduler)
{
    return scheduler->active_count * scheduler->params.shape->table_count;
}

// The spare blocks keep a newcomer from being preempted at once.
static uint32_t blocks_wanted(const struct scheduler *scheduler, struct sequence *sequence)
{
    return sequence_blocks_wanted(sequence, &scheduler->pool) + scheduler_spare_blocks(scheduler);
}

static bool has_room(struct scheduler *scheduler, struct sequence *sequence)
{
    if (scheduler->active_count == scheduler->params.max_sequences) {
        return false;
    }
    sequence->is_long = long_is_due(scheduler, sequence);
    if (scheduler->long_sequence &&
        (sequence->is_long || !long_leaves_room(scheduler, blocks_wanted(scheduler, sequence)))) {
        return false;
    }
    // What has just been spilled may have been a prefix that it was to share.
    return blocks_wanted(scheduler, sequence) <= scheduler->pool.free_count;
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
    if (sequence_has_only_prompt(sequence)) {
        sequence->cached = (struct cached_tokens){0};
    }
    sequence_share_prefix(sequence, &scheduler->pool);
    sequence_stock(sequence, &scheduler->pool);
    dequeue(scheduler, sequence);
    if (sequence->is_long) {
        long_begin(scheduler, sequence);
    }
    enqueue(scheduler, sequence, seek_kv(scheduler, sequence));
}

static void advance_followers(struct scheduler *scheduler)
{
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->active, link) {
        if (sequence->state == SEQUENCE_FOLLOWING && !sequence->is_held) {
            sequence_share_prefix(sequence, &scheduler->pool);
            sequence_stock(sequence, &scheduler->pool);
            sequence->state = seek_kv(scheduler, sequence);
        }
    }
}

// Others pass a sequence that can only wait for the long one to end.
static bool must_stand_by(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct sequence *active = scheduler->long_sequence;
    return sequence->is_held ||
           (active && sequence->priority >= active->priority && long_excludes(scheduler, sequence));
}

static struct sequence *next_to_admit(const struct scheduler *scheduler)
{
    struct sequence *sequence = TAILQ_FIRST(&scheduler->waiting);
    while (sequence && must_stand_by(scheduler, sequence)) {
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
        struct sequence *worst = scheduler->long_sequence && long_excludes(scheduler, next)
                                     ? scheduler->long_sequence
                                     : TAILQ_LAST(&scheduler->active, sequence_queue);
        bool may_preempt = worst && next->priority < worst->priority;
        bool lacks_place = scheduler->active_count == scheduler->params.max_sequences;
        if ((lacks_place && !may_preempt) || !make_room(scheduler, may_preempt ? worst : NULL)) {
            return;
        }
    }
}

// ---- News from the tiers ----

bool scheduler_place_load(struct scheduler *scheduler, struct sequence *sequence,
                          uint32_t end_token)
{
    ASSERT(sequence->state == SEQUENCE_RESTORING);
    return sequence_place_load(sequence, &scheduler->pool, end_token,
                               scheduler_spare_blocks(scheduler) - sequence->shape->table_count);
}

void scheduler_expect_layers(struct sequence *sequence, uint32_t end_token)
{
    ASSERT(sequence->state == SEQUENCE_RESTORING && sequence->coming.stage == COMING_NONE);
    sequence->coming = (struct coming){COMING_LAYERS, sequence->planned_count, end_token};
}

void scheduler_expect_back(struct sequence *sequence, uint32_t first_token, uint32_t end_token)
{
    ASSERT(sequence->state == SEQUENCE_RESTORING &&
           first_token % sequence->shape->block_tokens == 0);
    sequence->coming = (struct coming){COMING_BACK, first_token, end_token};
    sequence->saved_count = first_token;
    sequence->state = SEQUENCE_RUNNING;
}

void scheduler_restored(struct scheduler *scheduler, struct sequence *sequence,
                        struct restored restored)
{
    bool is_back = sequence->coming.stage == COMING_BACK;
    uint32_t first = is_back ? sequence->coming.first_token : sequence->planned_count;
    uint32_t loaded = restored.end_token - MIN(restored.end_token, first);
    sequence->coming =
        (struct coming){is_back ? COMING_ARRIVED : COMING_NONE, first, first + loaded};
    if (sequence_has_only_prompt(sequence)) {
        sequence->cached.ram += loaded - restored.disk_count - restored.peer_count;
        sequence->cached.disk += restored.disk_count;
        sequence->cached.peer += restored.peer_count;
    } else {
        scheduler->counts.resumed_tokens += loaded;
    }
    sequence->planned_count += is_back ? 0 : loaded;
    sequence->saved_count = restored.held_count;
    if (sequence->is_long) {
        sequence->computed_count = sequence->planned_count; // so that it can be saved and spilled
    }
    if (loaded == 0 && sequence_has_gaps(sequence)) {
        sequence_undo_load(sequence, &scheduler->pool);
    }
    sequence_publish(sequence, &scheduler->pool);
    if (sequence->state == SEQUENCE_RESTORING) {
        sequence->state = restored.expects_more ? SEQUENCE_FOLLOWING : SEQUENCE_RUNNING;
    }
    sequence->transfer_count--;
    scheduler_settle(scheduler, sequence);
}

void scheduler_saved(struct scheduler *scheduler, struct sequence *sequence, uint32_t first_token,
                     kvf_status status)
{
    if (status != KVF_OK && status != KVF_PURGED && is_active(sequence)) {
        sequence->gap_token = MIN(sequence->gap_token, first_token);
    }
    sequence->save_counts[first_token / sequence->shape->chunk_tokens]--;
    sequence->transfer_count--;
    scheduler_settle(scheduler, sequence);
}
