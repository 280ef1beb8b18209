// The engine's thread: it takes the mail, plans a step, launches it, and completes the one before.
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "engine/state.h"

enum {
    MOST_PREFETCHED = 16
};

static struct job *job_of(struct sequence *sequence)
{
    return (struct job *)sequence;
}

static bool restore(void *context, struct sequence *sequence)
{
    struct engine *engine = context;
    return tiers_restore(engine->tiers, sequence, &job_of(sequence)->entry, &engine->scheduler);
}

static bool save(void *engine, struct sequence *sequence, uint32_t end_token)
{
    return tiers_save(((struct engine *)engine)->tiers, sequence, &job_of(sequence)->entry,
                      end_token);
}

static void emit(void *engine, struct sequence *sequence, const struct drawn *drawn,
                 enum finish finish)
{
    mailbox_post(&((struct engine *)engine)->mailbox, job_of(sequence), drawn, finish);
}

static void forget(void *engine, struct sequence *sequence)
{
    struct tiers *tiers = ((struct engine *)engine)->tiers;
    if (tiers) {
        tiers_forget(tiers, &job_of(sequence)->entry);
    }
    job_release(job_of(sequence));
}

struct scheduler_hooks engine_hooks(struct engine *engine)
{
    return (struct scheduler_hooks){
        engine, engine->tiers ? restore : NULL, engine->tiers ? save : NULL, emit, forget,
    };
}

// Only this thread sets has_failed, so it reads that without the lock. A dead rank is the cause of
// whatever else has failed, so its message takes the place of kvf_last_error.
static void fail(struct engine *engine)
{
    struct mailbox *mailbox = &engine->mailbox;
    if (!mailbox->has_failed) {
        ranks_check(engine->ranks);
        pthread_mutex_lock(&mailbox->lock);
        snprintf(mailbox->failure, sizeof mailbox->failure, "%s", kvf_last_error());
        mailbox->has_failed = true;
        pthread_mutex_unlock(&mailbox->lock);
        wakeup_send(mailbox->event_fd); // there may be no request left to end
    }
}

static void take_mail(struct engine *engine)
{
    struct mailbox *mailbox = &engine->mailbox;
    struct job_queue arrivals = TAILQ_HEAD_INITIALIZER(arrivals);
    struct job_queue aborts = TAILQ_HEAD_INITIALIZER(aborts);
    struct job *job;
    pthread_mutex_lock(&mailbox->lock);
    TAILQ_CONCAT(&arrivals, &mailbox->arrivals, arrival_link);
    mailbox->stats.waiting_count += mailbox->arrival_count;
    mailbox->arrival_count = 0;
    TAILQ_CONCAT(&aborts, &mailbox->aborts, abort_link);
    mailbox->has_alarm = false;
    pthread_mutex_unlock(&mailbox->lock);
    TAILQ_FOREACH(job, &arrivals, arrival_link) {
        scheduler_add(&engine->scheduler, &job->sequence);
        if (engine->tiers) {
            tiers_meet(engine->tiers, &job->sequence, &job->entry, &engine->scheduler);
        }
    }
    for (struct job *next = TAILQ_FIRST(&aborts); (job = next);) {
        next = TAILQ_NEXT(job, abort_link);
        scheduler_abort(&engine->scheduler, &job->sequence, FINISH_ABORT);
        job_release(job);
    }
    if (ranks_check(engine->ranks) != KVF_OK) {
        fail(engine);
    }
    if (mailbox->has_failed) {
        scheduler_abort_all(&engine->scheduler, FINISH_ERROR);
    }
}

static void report(struct engine *engine)
{
    struct mailbox *mailbox = &engine->mailbox;
    const struct scheduler *scheduler = &engine->scheduler;
    const struct block_pool *pool = &scheduler->pool;
    uint32_t block_count = cache_count_in_all_layers(&engine->model, pool->block_count);
    uint32_t used_count =
        cache_count_in_all_layers(&engine->model, pool->block_count - pool->free_count);
    pthread_mutex_lock(&mailbox->lock);
    mailbox->stats = (struct engine_stats){
        .scheduler = scheduler->counts,
        .tiers = engine->tiers ? tiers_report(engine->tiers) : (struct tiers_report){0},
        .waiting_count = scheduler->waiting_count,
        .active_count = scheduler->active_count,
        .used_block_count = used_count,
        .free_block_count = block_count - used_count,
    };
    bool has_events = mailbox->events.tokens.size > 0 || !TAILQ_EMPTY(&mailbox->events.ended);
    pthread_mutex_unlock(&mailbox->lock);
    if (has_events) {
        wakeup_send(mailbox->event_fd);
    }
}

static bool poll_tiers(struct engine *engine)
{
    return engine->tiers && tiers_poll(engine->tiers, &engine->scheduler);
}

// For the first few that must wait, while their KV would fit on the device: RAM holds more.
static void prefetch_for_waiting(struct engine *engine)
{
    struct sequence *sequence = TAILQ_FIRST(&engine->scheduler.waiting);
    uint32_t room_tokens = engine->scheduler.resident_tokens;
    for (int i = 0; sequence && i < MOST_PREFETCHED; i++, sequence = TAILQ_NEXT(sequence, link)) {
        if (sequence->token_count <= room_tokens) {
            room_tokens -= sequence->token_count;
            tiers_prefetch(engine->tiers, sequence, &job_of(sequence)->entry);
        }
    }
}

// The followers get the step, its input, and what names its far keys: the size of the salt, the
// tokens and the salt.
static void launch_on_all_ranks(struct engine *engine, struct packed_step *packed, uint32_t mark)
{
    const struct schedule *step = &engine->steps[mark];
    struct kv_sources sources = {0};
    if (step->overlapping) {
        sources.gate = tiers_gate(engine->tiers, step->overlapping, &packed->load_id);
    }
    ranks_send(engine->ranks, CHANNEL_STEPS, packed, sizeof *packed);
    ranks_send(engine->ranks, CHANNEL_STEPS, runner_input(engine->runner, mark),
               packed->input_bytes);
    if (packed->far.far_count > 0) {
        const uint32_t *tokens = step->streaming->tokens;
        const char *salt = job_of(step->streaming)->entry.salt;
        uint64_t salt_bytes = strlen(salt) + 1;
        ranks_send(engine->ranks, CHANNEL_STEPS, &salt_bytes, sizeof salt_bytes);
        ranks_send(engine->ranks, CHANNEL_STEPS, tokens, packed->far.far_count * sizeof *tokens);
        ranks_send(engine->ranks, CHANNEL_STEPS, salt, salt_bytes);
        sources.far = stream_begin(&engine->stream, salt, tokens, packed->far.far_count);
    }
    runner_launch(engine->runner, packed, mark, sources);
}

static bool launch_step(struct engine *engine)
{
    if (!scheduler_can_plan(&engine->scheduler)) {
        return false;
    }
    uint32_t mark = engine->launched_count % MARK_COUNT;
    engine->scheduler.long_yields = clock_now_ns() < engine->long_due_ns;
    scheduler_plan(&engine->scheduler, &engine->steps[mark]);
    report(engine);
    if (engine->steps[mark].work_count == 0) {
        return false;
    }
    struct packed_step packed;
    engine->launched_ns[mark] = clock_now_ns();
    if (runner_pack(engine->runner, &engine->steps[mark], mark, &packed) == KVF_OK) {
        launch_on_all_ranks(engine, &packed, mark);
    } else {
        fail(engine);
    }
    engine->launched_count++;
    return true;
}

// The others get the device for as long as the long sequence's step has had it.
static void note_time(struct engine *engine, const struct schedule *step, uint64_t launched_ns)
{
    uint64_t began_ns = MAX(launched_ns, engine->completed_ns);
    engine->completed_ns = clock_now_ns();
    if (step->streaming) {
        engine->long_due_ns = engine->completed_ns + (engine->completed_ns - launched_ns);
    }
    // This thread has awaited the loads of a step that follows.
    const struct schedule *next = &engine->steps[engine->completed_count % MARK_COUNT];
    if (engine->launched_count == engine->completed_count ||
        !(next->overlapping || next->streaming)) {
        costs_note_step(&engine->costs, step, engine->completed_ns - began_ns);
    }
}

// KV from weights that were overwritten meanwhile, or from sums that lack a rank, must reach
// neither a user nor the store.
static void complete_step(struct engine *engine)
{
    uint32_t mark = engine->completed_count++ % MARK_COUNT;
    const struct drawn *drawn = NULL;
    if (runner_wait(engine->runner, mark, &drawn) != KVF_OK ||
        ranks_check(engine->ranks) != KVF_OK ||
        (engine->computes_from_files &&
         safetensors_check_unchanged(engine->tensors, false) != KVF_OK)) {
        fail(engine);
    }
    struct schedule *step = &engine->steps[mark];
    step->lost_keys = runner_lost_keys(engine->runner, mark);
    note_time(engine, step, engine->launched_ns[mark]);
    if (step->overlapping) {
        tiers_end_overlap(engine->tiers, step->overlapping, &engine->scheduler);
    }
    scheduler_complete(&engine->scheduler, step, engine->mailbox.has_failed ? NULL : drawn);
}

// Returns whether anything happened that another round could follow up.
static bool run_round(struct engine *engine)
{
    take_mail(engine);
    bool has_news = poll_tiers(engine);
    scheduler_admit(&engine->scheduler);
    if (engine->tiers) {
        prefetch_for_waiting(engine);
        tiers_await_lookups(engine->tiers);
        has_news |= poll_tiers(engine);
    }
    bool launched = launch_step(engine);
    uint64_t in_flight = engine->launched_count - engine->completed_count;
    if (in_flight == engine->steps_in_flight || (in_flight > 0 && !launched)) {
        complete_step(engine);
    }
    report(engine);
    return has_news || in_flight > 0;
}

// Returns false when the engine is to stop.
static bool await_news(struct engine *engine)
{
    struct mailbox *mailbox = &engine->mailbox;
    bool is_busy = engine->tiers && tiers_are_busy(engine->tiers);
    pthread_mutex_lock(&mailbox->lock);
    bool stops = mailbox->is_closing && !is_busy && TAILQ_EMPTY(&mailbox->aborts);
    if (!stops && !mailbox->has_alarm && TAILQ_EMPTY(&mailbox->arrivals) &&
        TAILQ_EMPTY(&mailbox->aborts)) {
        if (is_busy) {
            condition_wait_until(&mailbox->has_mail, &mailbox->lock,
                                 clock_now_ns() + TRANSFER_POLL_NS);
        } else {
            pthread_cond_wait(&mailbox->has_mail, &mailbox->lock);
        }
    }
    pthread_mutex_unlock(&mailbox->lock);
    return !stops;
}

void *engine_run(void *engine)
{
    while (run_round(engine) || await_news(engine)) {
    }
    return NULL;
}
