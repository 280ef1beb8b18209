#include "engine/tiers/tiers.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"

#define LOOKUP_GRACE_NS (2 * NS_PER_MS)
#define SAVE_PATIENCE_NS (500 * NS_PER_MS) // while a sequence waits for its blocks

struct transfer {
    STAILQ_ENTRY(transfer) link;
    struct sequence *sequence;
    struct tiers_entry *entry;
    uint64_t started_ns;
    uint32_t first_token;
    bool is_restore;
    struct take_plan take;
    kvf_status lookup_status;
    kvf_match match;
    struct joint joint; // not started if a restore has nothing to load
};

STAILQ_HEAD(transfer_queue, transfer);

struct tiers {
    struct rank_pages own;
    struct joints joints;
    struct handoffs handoffs;

    struct transfer_queue moving;
    uint32_t transfer_count;
    bool has_new_lookups;
    uint64_t complained_ns;
    struct tiers_report counts;

    // A restore's prompt is the lookup thread's from `asking` until `answered`.
    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct transfer_queue asking;
    struct transfer_queue answered;
    bool is_closing;
};

static kvf_status update_prompt(const struct tiers *tiers, const struct sequence *sequence,
                                struct tiers_entry *entry)
{
    return rank_pages_extend(&tiers->own, &entry->prompt, entry->salt, sequence->tokens,
                             sequence->token_count);
}

static kvf_status start_moving(struct tiers *tiers, struct transfer *transfer, uint32_t first_token,
                               uint32_t end_token)
{
    transfer->first_token = first_token;
    struct move move = {transfer->is_restore, first_token, end_token,
                        transfer->match.stored_tokens};
    return joint_start(&tiers->joints, &transfer->joint, move, transfer->sequence,
                       transfer->entry->prompt, transfer->entry->salt);
}

// ---- The lookup thread ----

static kvf_status look_up_and_load(struct tiers *tiers, struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    kvf_lookup_params params = KVF_INIT(kvf_lookup_params, .spare_tokens = 1,
                                        .flags = transfer->take.is_local ? KVF_LOOKUP_LOCAL : 0);
    TRY(update_prompt(tiers, sequence, transfer->entry));
    TRY(kvf_lookup(tiers->own.client, transfer->entry->prompt, &params, &transfer->match));
    // To add part of a block to a device hit, computing is quicker than moving its whole chunk.
    uint32_t first = sequence->planned_count;
    uint32_t least_gain = first == 0 || transfer->take.is_taken ? 1 : sequence->block_tokens;
    return transfer->match.tokens >= first + least_gain
               ? start_moving(tiers, transfer, first, transfer->match.tokens)
               : KVF_OK;
}

static void *run_lookups(void *argument)
{
    struct tiers *tiers = argument;
    pthread_mutex_lock(&tiers->lock);
    while (!tiers->is_closing) {
        struct transfer *transfer = STAILQ_FIRST(&tiers->asking);
        if (!transfer) {
            pthread_cond_wait(&tiers->changed, &tiers->lock);
            continue;
        }
        pthread_mutex_unlock(&tiers->lock);
        transfer->lookup_status = look_up_and_load(tiers, transfer);
        pthread_mutex_lock(&tiers->lock);
        STAILQ_REMOVE_HEAD(&tiers->asking, link);
        STAILQ_INSERT_TAIL(&tiers->answered, transfer, link);
        pthread_cond_broadcast(&tiers->changed);
    }
    pthread_mutex_unlock(&tiers->lock);
    return NULL;
}

// ---- The engine's thread ----

static struct transfer *transfer_create(struct sequence *sequence, struct tiers_entry *entry,
                                        bool is_restore)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (transfer) {
        *transfer = (struct transfer){
            .sequence = sequence,
            .entry = entry,
            .started_ns = clock_now_ns(),
            .is_restore = is_restore,
            .match.size = sizeof(kvf_match),
        };
    }
    return transfer;
}

void tiers_meet(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                const struct scheduler *scheduler)
{
    if (entry->handoff.asked.role != HANDOFF_NONE) {
        kvf_prompt *prompt = update_prompt(tiers, sequence, entry) == KVF_OK ? entry->prompt : NULL;
        handoff_begin(&tiers->handoffs, &entry->handoff, sequence, prompt, &scheduler->pool);
    }
}

void tiers_forget(struct tiers_entry *entry)
{
    handoff_end(&entry->handoff);
}

void tiers_decline(const struct tiers *tiers, const struct handoff *handoff)
{
    handoffs_decline(&tiers->handoffs, handoff);
}

bool tiers_restore(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry)
{
    struct transfer *transfer = transfer_create(sequence, entry, true);
    if (!transfer) {
        return false;
    }
    transfer->take = handoff_plan_restore(&entry->handoff);
    pthread_mutex_lock(&tiers->lock);
    STAILQ_INSERT_TAIL(&tiers->asking, transfer, link);
    pthread_cond_broadcast(&tiers->changed);
    pthread_mutex_unlock(&tiers->lock);
    tiers->transfer_count++;
    tiers->has_new_lookups = true;
    return true;
}

bool tiers_save(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                uint32_t end_token)
{
    struct transfer *transfer = transfer_create(sequence, entry, false);
    if (!transfer || update_prompt(tiers, sequence, entry) != KVF_OK ||
        start_moving(tiers, transfer, sequence->saved_count, end_token) != KVF_OK) {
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
static void note_failure(struct tiers *tiers, uint64_t *count, const char *what, kvf_status status)
{
    (*count)++;
    if (log_is_due(&tiers->complained_ns)) {
        LOG_WARNING("a %s failed (%s), so its KV is computed when needed; /metrics counts these",
                    what, kvf_status_name(status));
    }
}

static struct restored end_restore(struct tiers *tiers, const struct transfer *transfer)
{
    if (transfer->lookup_status != KVF_OK && transfer->lookup_status != KVF_MISS) {
        note_failure(tiers, &tiers->counts.failed_lookups, "lookup", transfer->lookup_status);
    }
    const kvf_match *match = &transfer->match;
    if (!transfer->joint.op) {
        return (struct restored){.held_count = match->tokens};
    }
    kvf_status status = transfer->joint.outcome.status;
    if (status == KVF_OK) {
        histogram_add(&tiers->counts.restores, clock_now_ns() - transfer->started_ns);
    } else if (status != KVF_CANCELLED) {
        note_failure(tiers, &tiers->counts.failed_loads, "load", status);
    }
    uint32_t end = MAX(transfer->joint.outcome.done_token, transfer->first_token);
    uint32_t loaded = end - transfer->sequence->planned_count;
    uint32_t peer_count = MIN(match->peer_tokens, loaded);
    return (struct restored){
        .end_token = end,
        .disk_count =
            MIN(match->tokens - match->ram_tokens - match->peer_tokens, loaded - peer_count),
        .peer_count = peer_count,
        .held_count = status == KVF_OK ? end : 0,
    };
}

static void end_transfer(struct tiers *tiers, struct transfer *transfer,
                         struct scheduler *scheduler)
{
    kvf_status status = transfer->joint.outcome.status;
    if (transfer->is_restore) {
        struct restored restored = end_restore(tiers, transfer);
        if (transfer->take.is_taken) {
            handoff_end_restore(&tiers->handoffs, &transfer->entry->handoff, transfer->take,
                                status != KVF_OK, &restored);
        }
        scheduler_restored(scheduler, transfer->sequence, restored);
    } else {
        if (status != KVF_OK) {
            note_failure(tiers, &tiers->counts.failed_saves, "save", status);
        }
        scheduler_saved(scheduler, transfer->sequence, transfer->first_token, status);
    }
    kvf_op_free(transfer->joint.op);
    free(transfer);
    tiers->transfer_count--;
}

static bool is_over(struct tiers *tiers, struct transfer *transfer,
                    const struct scheduler *scheduler)
{
    if (!transfer->joint.op) {
        return true;
    }
    enum sequence_state state = transfer->sequence->state;
    bool keeps_others_waiting = scheduler->is_starved && state != SEQUENCE_RUNNING &&
                                !transfer->entry->handoff.has_lease &&
                                clock_now_ns() > transfer->started_ns + SAVE_PATIENCE_NS;
    if (transfer->is_restore ? state == SEQUENCE_ENDED : keeps_others_waiting) {
        joint_cancel(&tiers->joints, &transfer->joint);
    }
    return joint_finish(&transfer->joint);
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
        if (is_over(tiers, transfer, scheduler)) {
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
    TRY(thread_start(&tiers->thread, "kvf-lookups", run_lookups, tiers));
    tiers->has_thread = true;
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
        .moving = STAILQ_HEAD_INITIALIZER(tiers->moving),
        .lock = PTHREAD_MUTEX_INITIALIZER,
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
