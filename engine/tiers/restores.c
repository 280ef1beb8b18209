// A restore on the engine's thread, from when its load has begun.
#include "base/clock.h"
#include "engine/tiers/state.h"

// How much longer than its own work a step may wait for layers. Nothing else runs meanwhile.
#define BUSY_SLACK_NS (2 * NS_PER_MS)
#define IDLE_SLACK_NS (50 * NS_PER_MS)

static bool step_would_keep_pace(const struct tiers *tiers, const struct transfer *transfer,
                                 const struct scheduler *scheduler)
{
    uint32_t done = kvf_op_done_layer(transfer->joint.op);
    if (done == 0) {
        return false;
    }
    uint64_t left_ns =
        (clock_now_ns() - transfer->loading_since_ns) * (tiers->layer_count - done) / done;
    uint32_t first = transfer->move.end_token;
    uint32_t end = MIN(transfer->sequence->token_count, first + scheduler->params.max_rows);
    return left_ns <= costs_compute_ns(tiers->costs, first, end) +
                          (scheduler_is_idle(scheduler) ? IDLE_SLACK_NS : BUSY_SLACK_NS);
}

// A sequence that has computed the front waits half as long as computing the rest would take.
static bool back_is_late(const struct tiers *tiers, struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    if (sequence->planned_count < transfer->move.first_token || sequence->step_count > 0) {
        return false;
    }
    if (transfer->due_ns == 0) {
        uint32_t done = kvf_op_done_token(transfer->joint.op);
        transfer->due_ns =
            clock_now_ns() + costs_compute_ns(tiers->costs, done, transfer->move.end_token) / 2;
    }
    return clock_now_ns() > transfer->due_ns;
}

void restore_place(struct tiers *tiers, struct transfer *transfer, struct scheduler *scheduler)
{
    struct sequence *sequence = transfer->sequence;
    transfer->awaits_blocks = false;
    if (sequence->state == SEQUENCE_RESTORING &&
        scheduler_place_load(scheduler, sequence, transfer->move.end_token)) {
        transfer->move.first_token = MAX(transfer->move.first_token, sequence->far_count);
        transfer->loading_since_ns = clock_now_ns();
        transfer->lookup_status = tiers_start_move(tiers, transfer);
    }
}

bool restore_watch(struct tiers *tiers, struct transfer *transfer,
                   const struct scheduler *scheduler)
{
    struct sequence *sequence = transfer->sequence;
    const struct move *move = &transfer->move;
    if (sequence->state != SEQUENCE_RESTORING) {
        if (sequence->state != SEQUENCE_RUNNING || back_is_late(tiers, transfer)) {
            joint_cancel(&tiers->joints, &transfer->joint);
        }
        return false;
    }
    if (transfer->kind == LOAD_BACK) {
        scheduler_expect_back(sequence, move->first_token, move->end_token);
        return true;
    }
    if (transfer->kind == LOAD_BY_LAYER && sequence->coming.stage == COMING_NONE &&
        step_would_keep_pace(tiers, transfer, scheduler)) {
        scheduler_expect_layers(sequence, move->end_token);
        return true;
    }
    return false;
}

static struct restored result_of(struct tiers *tiers, const struct transfer *transfer)
{
    const kvf_match *match = &transfer->match;
    kvf_status status = transfer->joint.outcome.status;
    if (status == KVF_OK) {
        histogram_add(&tiers->counts.restores, clock_now_ns() - transfer->started_ns);
    } else if (status != KVF_CANCELLED) {
        tiers_note_failure(tiers, &tiers->counts.failed_loads, "load", status);
    }
    const struct sequence *sequence = transfer->sequence;
    if ((transfer->kind == LOAD_BY_LAYER || sequence_has_gaps(sequence)) && status != KVF_OK) {
        bool tries_again = status != KVF_TIMEOUT && !transfer->entry->lost_a_load;
        transfer->entry->lost_a_load = true;
        return (struct restored){.expects_more = tries_again};
    }
    uint32_t end = MAX(transfer->joint.outcome.done_token, transfer->move.first_token);
    uint32_t first = transfer->move.first_token - sequence->far_count;
    uint32_t fetched = transfer->kind == LOAD_RAM_FRONT ? 0 : end - first;
    uint32_t peer_count = MIN(match->peer_tokens, fetched);
    return (struct restored){
        .end_token = end,
        .disk_count =
            MIN(match->tokens - match->ram_tokens - match->peer_tokens, fetched - peer_count),
        .peer_count = peer_count,
        .held_count = status == KVF_OK ? end : 0,
        .expects_more = transfer->kind == LOAD_RAM_FRONT && status == KVF_OK,
    };
}

void restore_end(struct tiers *tiers, const struct transfer *transfer, struct scheduler *scheduler)
{
    if (transfer->lookup_status != KVF_OK && transfer->lookup_status != KVF_MISS) {
        tiers_note_failure(tiers, &tiers->counts.failed_lookups, "lookup", transfer->lookup_status);
    }
    tiers->counts.passed_over_tokens += transfer->passed_over_tokens;
    struct restored restored = transfer->joint.op
                                   ? result_of(tiers, transfer)
                                   : (struct restored){.held_count = transfer->match.tokens};
    if (transfer->kind == LOAD_BACK && transfer->sequence->coming.stage != COMING_BACK) {
        restored = (struct restored){.held_count = restored.held_count}; // it has no front
    }
    if (transfer->take.is_taken) {
        handoff_end_restore(&tiers->handoffs, &transfer->entry->handoff, transfer->take,
                            transfer->joint.outcome.status != KVF_OK, &restored);
    }
    scheduler_restored(scheduler, transfer->sequence, restored);
}
