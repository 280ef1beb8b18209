#include "engine/tiers/tiers.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"
#include "engine/tiers/gate.h"
#include "engine/tiers/state.h"

#define LOOKUP_GRACE_NS (2 * NS_PER_MS)
#define SAVE_PATIENCE_NS (500 * NS_PER_MS) // while a sequence waits for its blocks

kvf_status tiers_update_prompt(const struct tiers *tiers, const struct sequence *sequence,
                               struct tiers_entry *entry)
{
    return rank_pages_extend(&tiers->own, &entry->prompt, entry->salt, sequence->tokens,
                             sequence->token_count);
}

kvf_status tiers_start_move(struct tiers *tiers, struct transfer *transfer)
{
    return joint_start(&tiers->joints, &transfer->joint, transfer->move, transfer->sequence,
                       transfer->entry->prompt, transfer->entry->salt);
}

static struct transfer *transfer_create(struct sequence *sequence, struct tiers_entry *entry,
                                        struct move move)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (transfer) {
        *transfer = (struct transfer){
            .sequence = sequence,
            .entry = entry,
            .started_ns = clock_now_ns(),
            .move = move,
            .match.size = sizeof(kvf_match),
        };
    }
    return transfer;
}

// What a take has brought stays in RAM until it is loaded, and the long sequence ahead may need
// that room in order to end. Behind another, a long prompt comes as an ordinary hit.
static bool is_worth_taking(const struct tiers *tiers, struct sequence *sequence,
                            const struct scheduler *scheduler)
{
    return sequence->is_long ? tiers->long_count == 1 && !scheduler->long_sequence
                             : !sequence_is_in_pool(sequence, &scheduler->pool);
}

void tiers_meet(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                const struct scheduler *scheduler)
{
    // Blocks from before a purge must be neither hit nor, through that, stored again.
    sequence_set_era(sequence, kvf_client_purge_mark(tiers->own.client));
    entry->came_long = sequence->is_long;
    tiers->long_count += entry->came_long;
    enum handoff_role role = entry->handoff.asked.role;
    if (role != HANDOFF_NONE) {
        kvf_prompt *prompt =
            tiers_update_prompt(tiers, sequence, entry) == KVF_OK ? entry->prompt : NULL;
        bool declines = role == HANDOFF_TAKE && !is_worth_taking(tiers, sequence, scheduler);
        handoff_begin(&tiers->handoffs, &entry->handoff, sequence, prompt, declines);
    }
}

const struct rank_pages *tiers_pages(const struct tiers *tiers)
{
    return &tiers->own;
}

void tiers_forget(struct tiers *tiers, struct tiers_entry *entry)
{
    tiers->long_count -= entry->came_long;
    long_end_hold(tiers, entry);
    handoff_end(&entry->handoff);
}

void tiers_decline(const struct tiers *tiers, const struct handoff *handoff)
{
    handoffs_decline(&tiers->handoffs, handoff);
}

// While a transfer is going, the prompt may be the lookup thread's. A hand-off fetches by itself.
void tiers_prefetch(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry)
{
    if (!entry->was_prefetched && sequence->transfer_count == 0 &&
        entry->handoff.asked.role != HANDOFF_TAKE) {
        entry->was_prefetched = true;
        if (tiers_update_prompt(tiers, sequence, entry) == KVF_OK) {
            kvf_prefetch(tiers->own.client, entry->prompt, NULL);
        }
    }
}

bool tiers_restore(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                   const struct scheduler *scheduler)
{
    struct move move = {.is_load = true, .first_token = sequence->planned_count};
    struct transfer *transfer = transfer_create(sequence, entry, move);
    if (!transfer) {
        return false;
    }
    transfer->take = handoff_plan_restore(&entry->handoff);
    transfer->costs = *tiers->costs;
    transfer->device_was_idle = scheduler_is_idle(scheduler);
    // What is passed over is not stored again, so a giver's node might lack it.
    transfer->loads_all = tiers->always_loads || sequence->is_long || transfer->take.is_taken ||
                          entry->handoff.asked.role == HANDOFF_GIVE;
    entry->was_prefetched = false;
    tiers->holder = sequence->is_long ? entry : tiers->holder;
    pthread_mutex_lock(&tiers->lock);
    STAILQ_INSERT_TAIL(&tiers->asking, transfer, link);
    pthread_cond_broadcast(&tiers->changed);
    pthread_mutex_unlock(&tiers->lock);
    tiers->transfer_count++;
    tiers->has_new_lookups = true;
    return true;
}

static kvf_status start_save(struct tiers *tiers, struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    TRY(tiers_update_prompt(tiers, sequence, transfer->entry));
    if (sequence->is_long && sequence->state == SEQUENCE_RUNNING) {
        tiers->holder = transfer->entry;
        transfer->move.waits_for_room = true;
        long_hold(tiers, transfer);
    }
    return tiers_start_move(tiers, transfer);
}

bool tiers_save(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                uint32_t end_token)
{
    struct move move = {.first_token = sequence->saved_count, .end_token = end_token};
    struct transfer *transfer = transfer_create(sequence, entry, move);
    if (!transfer || start_save(tiers, transfer) != KVF_OK) {
        tiers->counts.failed_saves++;
        free(transfer);
        return false;
    }
    STAILQ_INSERT_TAIL(&tiers->moving, transfer, link);
    tiers->transfer_count++;
    return true;
}

void tiers_await_lookups(struct tiers *tiers)
{
    if (!tiers->has_new_lookups) {
        return;
    }
    tiers->has_new_lookups = false;
    uint64_t deadline_ns = clock_now_ns() + LOOKUP_GRACE_NS;
    pthread_mutex_lock(&tiers->lock);
    while (!STAILQ_EMPTY(&tiers->asking) &&
           condition_wait_until(&tiers->changed, &tiers->lock, deadline_ns)) {
    }
    pthread_mutex_unlock(&tiers->lock);
}

// A store in trouble fails every request, so the log hears of it now and then.
void tiers_note_failure(struct tiers *tiers, uint64_t *count, const char *what, kvf_status status)
{
    (*count)++;
    if (log_is_due(&tiers->complained_ns)) {
        LOG_WARNING("a %s failed (%s), so its KV is computed when needed; /metrics counts these",
                    what, kvf_status_name(status));
    }
}

static void end_transfer(struct tiers *tiers, struct transfer *transfer,
                         struct scheduler *scheduler)
{
    kvf_status status = transfer->joint.outcome.status;
    if (transfer->move.is_load) {
        restore_end(tiers, transfer, scheduler);
    } else {
        if (status != KVF_OK) {
            tiers_note_failure(tiers, &tiers->counts.failed_saves, "save", status);
        }
        if (transfer->sequence->is_long) {
            long_note_save(tiers, transfer, scheduler);
        }
        scheduler_saved(scheduler, transfer->sequence, transfer->move.first_token, status);
    }
    kvf_op_free(transfer->joint.op);
    free(transfer);
    tiers->transfer_count--;
}

static bool is_in_step(const struct transfer *transfer)
{
    return transfer->move.is_load && transfer->sequence->coming.stage == COMING_IN_STEP;
}

// Returns whether the scheduler has anything new to do.
static bool watch(struct tiers *tiers, struct transfer *transfer, const struct scheduler *scheduler)
{
    if (transfer->move.is_load) {
        return restore_watch(tiers, transfer, scheduler);
    }
    const struct sequence *sequence = transfer->sequence;
    bool keeps_blocks =
        sequence->state != SEQUENCE_RUNNING || (!sequence->is_long && sequence_lags(sequence));
    if (scheduler->is_starved && keeps_blocks && !transfer->entry->handoff.has_lease &&
        clock_now_ns() > transfer->started_ns + SAVE_PATIENCE_NS) {
        joint_cancel(&tiers->joints, &transfer->joint);
    }
    return false;
}

static struct transfer *find_overlapped(const struct tiers *tiers, const struct sequence *sequence)
{
    struct transfer *transfer = STAILQ_FIRST(&tiers->moving);
    while (transfer && !(transfer->sequence == sequence && is_in_step(transfer))) {
        transfer = STAILQ_NEXT(transfer, link);
    }
    ASSERT(transfer != NULL);
    return transfer;
}

struct layer_gate tiers_gate(const struct tiers *tiers, const struct sequence *sequence,
                             uint64_t *load_id)
{
    const struct joint *joint = &find_overlapped(tiers, sequence)->joint;
    *load_id = joint->outcome.id;
    return (struct layer_gate){await_layer_of_op, joint->op};
}

// Every rank has seen its load end or has cancelled it, so the answers are on their way.
void tiers_end_overlap(struct tiers *tiers, const struct sequence *sequence,
                       struct scheduler *scheduler)
{
    struct transfer *transfer = find_overlapped(tiers, sequence);
    for (joints_listen(&tiers->joints); !joint_finish(&transfer->joint);
         joints_listen(&tiers->joints)) {
        nanosleep(&(struct timespec){.tv_nsec = TRANSFER_POLL_NS}, NULL);
    }
    STAILQ_REMOVE(&tiers->moving, transfer, transfer, link);
    end_transfer(tiers, transfer, scheduler);
}

static bool is_over(struct transfer *transfer)
{
    if (!transfer->joint.op) {
        return true;
    }
    return !is_in_step(transfer) && joint_finish(&transfer->joint) &&
           (!transfer->move.waits_for_room || long_save_may_end(transfer));
}

bool tiers_poll(struct tiers *tiers, struct scheduler *scheduler)
{
    struct transfer_queue polled = STAILQ_HEAD_INITIALIZER(polled);
    STAILQ_CONCAT(&polled, &tiers->moving);
    pthread_mutex_lock(&tiers->lock);
    STAILQ_CONCAT(&polled, &tiers->answered);
    pthread_mutex_unlock(&tiers->lock);
    joints_listen(&tiers->joints);
    bool has_news = false;
    for (struct transfer *transfer = STAILQ_FIRST(&polled), *next; transfer; transfer = next) {
        next = STAILQ_NEXT(transfer, link);
        if (transfer->awaits_blocks) {
            restore_place(tiers, transfer, scheduler);
        }
        has_news |= transfer->joint.op && watch(tiers, transfer, scheduler);
        if (is_over(transfer)) {
            end_transfer(tiers, transfer, scheduler);
            has_news = true;
        } else {
            STAILQ_INSERT_TAIL(&tiers->moving, transfer, link);
        }
    }
    return handoffs_poll(&tiers->handoffs) || has_news;
}

bool tiers_are_busy(const struct tiers *tiers)
{
    return tiers->transfer_count > 0 || !LIST_EMPTY(&tiers->handoffs.held);
}

struct tiers_report tiers_report(const struct tiers *tiers)
{
    struct tiers_report report = tiers->counts;
    memcpy(report.handoffs, tiers->handoffs.counts, sizeof report.handoffs);
    memcpy(report.node, tiers->handoffs.node, sizeof report.node);
    return report;
}

// ---- Opening and closing ----

static kvf_status start(struct tiers *tiers, const struct tiers_params *params,
                        const struct model *model)
{
    TRY(rank_pages_open(&tiers->own, params, model));
    TRY(thread_start(&tiers->thread, "kvf-lookups", lookups_run, tiers));
    tiers->has_thread = true;
    if (tiers->own.slabs) {
        tiers_find_room(tiers, 0); // so that no request has to wait for a first answer
    }
    return KVF_OK;
}

kvf_status tiers_open(const struct tiers_params *params, const struct model *model,
                      struct ranks *ranks, struct tiers **opened)
{
    struct tiers *tiers = malloc(sizeof *tiers);
    TRY(tiers ? KVF_OK : FAIL_NO_MEMORY());
    *tiers = (struct tiers){
        .joints = {.ranks = ranks, .own = &tiers->own, .lock = PTHREAD_MUTEX_INITIALIZER},
        .handoffs = {.own = &tiers->own, .timeout_ms = params->handoff_timeout_ms},
        .costs = params->costs,
        .layer_count = model->config->layer_count,
        .always_loads = params->always_loads,
        .moving = STAILQ_HEAD_INITIALIZER(tiers->moving),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .room.usable_share = long_usable_share(model),
        .changed = PTHREAD_COND_INITIALIZER,
        .asking = STAILQ_HEAD_INITIALIZER(tiers->asking),
        .answered = STAILQ_HEAD_INITIALIZER(tiers->answered),
    };
    kvf_status status = start(tiers, params, model);
    if (status != KVF_OK) {
        tiers_close(tiers);
        return status;
    }
    *opened = tiers;
    return KVF_OK;
}

void tiers_close(struct tiers *tiers)
{
    if (!tiers) {
        return;
    }
    if (tiers->has_thread) {
        pthread_mutex_lock(&tiers->lock);
        tiers->is_closing = true;
        pthread_cond_broadcast(&tiers->changed);
        pthread_mutex_unlock(&tiers->lock);
        pthread_join(tiers->thread, NULL);
        if (kvf_client_connected(tiers->own.client) &&
            kvf_client_flush(tiers->own.client, tiers->own.timeout_ms) != KVF_OK) {
            LOG_WARNING("the store has not written everything to disk yet: %s", kvf_last_error());
        }
    }
    rank_pages_close(&tiers->own);
    free(tiers);
}
