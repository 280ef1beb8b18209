// Jobs on their way to the engine's thread, and events on their way back.
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/thread.h"
#include "engine/state.h"

static void job_free(struct job *job)
{
    sequence_free(&job->sequence);
    kvf_prompt_free(job->entry.prompt);
    free(job->entry.salt);
    free(job);
}

void job_release(struct job *job)
{
    if (atomic_fetch_sub(&job->holder_count, 1) == 1) {
        job_free(job);
    }
}

const struct engine_facts *engine_facts(const struct engine *engine)
{
    return &engine->facts;
}

kvf_status engine_submit(struct engine *engine, const struct job_params *params,
                         struct job **submitted)
{
    struct job *job = calloc(1, sizeof *job);
    TRY(job ? KVF_OK : FAIL_NO_MEMORY());
    job->owner = params->owner;
    job->holder_count = 2;
    job->entry.handoff.asked = params->handoff;
    job->entry.salt = strdup(params->cache_salt ? params->cache_salt : "");
    if (sequence_init(&job->sequence, params, engine->config.eos_tokens, engine->config.eos_count,
                      &engine->model.cache.shape) != KVF_OK ||
        !job->entry.salt) {
        job_free(job);
        return FAIL_NO_MEMORY();
    }
    *submitted = job;
    struct mailbox *mailbox = &engine->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    TAILQ_INSERT_TAIL(&mailbox->arrivals, job, arrival_link);
    mailbox->arrival_count++;
    pthread_cond_signal(&mailbox->has_mail);
    pthread_mutex_unlock(&mailbox->lock);
    return KVF_OK;
}

static void request_abort(struct mailbox *mailbox, struct job *job)
{
    if (!job->has_ended && !job->is_aborting) {
        job->is_aborting = true;
        job->holder_count++;
        TAILQ_INSERT_TAIL(&mailbox->aborts, job, abort_link);
        pthread_cond_signal(&mailbox->has_mail);
    }
}

void engine_abort(struct engine *engine, struct job *job)
{
    pthread_mutex_lock(&engine->mailbox.lock);
    request_abort(&engine->mailbox, job);
    pthread_mutex_unlock(&engine->mailbox.lock);
}

void engine_decline(struct engine *engine, const struct handoff *handoff)
{
    tiers_decline(engine->tiers, handoff);
}

void engine_name_node(struct engine *engine, char node[KVF_NODE_BYTES])
{
    pthread_mutex_lock(&engine->mailbox.lock);
    memcpy(node, engine->mailbox.stats.tiers.node, KVF_NODE_BYTES);
    pthread_mutex_unlock(&engine->mailbox.lock);
}

void mailbox_raise_alarm(void *argument)
{
    struct mailbox *mailbox = argument;
    pthread_mutex_lock(&mailbox->lock);
    mailbox->has_alarm = true;
    pthread_cond_signal(&mailbox->has_mail);
    pthread_mutex_unlock(&mailbox->lock);
}

void mailbox_post(struct mailbox *mailbox, struct job *job, const struct drawn *drawn,
                  enum finish finish)
{
    struct engine_event event = {job->owner, finish, .cached = job->sequence.cached,
                                 .is_given = job->entry.handoff.is_met};
    if (drawn) {
        event.drawn = *drawn;
    }
    pthread_mutex_lock(&mailbox->lock);
    if (finish != FINISH_NONE) {
        job->has_ended = true;
        job->last_event = event;
        job->last_event.finish = job->lost_token ? FINISH_ERROR : finish;
        TAILQ_INSERT_TAIL(&mailbox->events.ended, job, end_link);
    } else if (!job->lost_token) {
        BUFFER_PUSH(&mailbox->events.tokens, event);
        job->lost_token = mailbox->events.tokens.failed;
    }
    if (job->lost_token) {
        request_abort(mailbox, job);
    }
    pthread_mutex_unlock(&mailbox->lock);
}

int engine_event_fd(const struct engine *engine)
{
    return engine->mailbox.event_fd;
}

static void take_events(struct engine *engine)
{
    struct mailbox *mailbox = &engine->mailbox;
    wakeup_clear(mailbox->event_fd);
    buffer_clear(&engine->taken.tokens);
    engine->taken_position = 0;
    pthread_mutex_lock(&mailbox->lock);
    struct buffer emptied = engine->taken.tokens;
    engine->taken.tokens = mailbox->events.tokens;
    mailbox->events.tokens = emptied;
    TAILQ_CONCAT(&engine->taken.ended, &mailbox->events.ended, end_link);
    pthread_mutex_unlock(&mailbox->lock);
}

bool engine_next_event(struct engine *engine, struct engine_event *event)
{
    struct events *taken = &engine->taken;
    if (engine->taken_position == BUFFER_COUNT(taken->tokens, *event) &&
        TAILQ_EMPTY(&taken->ended)) {
        take_events(engine);
    }
    if (engine->taken_position < BUFFER_COUNT(taken->tokens, *event)) {
        *event = ((const struct engine_event *)taken->tokens.data)[engine->taken_position++];
        return true;
    }
    struct job *job = TAILQ_FIRST(&taken->ended);
    if (!job) {
        return false;
    }
    TAILQ_REMOVE(&taken->ended, job, end_link);
    *event = job->last_event;
    job_release(job);
    return true;
}

uint32_t engine_waiting_count(struct engine *engine)
{
    pthread_mutex_lock(&engine->mailbox.lock);
    uint32_t count = engine->mailbox.arrival_count + engine->mailbox.stats.waiting_count;
    pthread_mutex_unlock(&engine->mailbox.lock);
    return count;
}

const char *engine_failure(struct engine *engine)
{
    pthread_mutex_lock(&engine->mailbox.lock);
    bool has_failed = engine->mailbox.has_failed;
    pthread_mutex_unlock(&engine->mailbox.lock);
    return has_failed ? engine->mailbox.failure : NULL;
}
