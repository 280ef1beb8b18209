// Cuts a transfer into steps.
#include "base/status.h"
#include "connectors/transfer/op.h"

// About what one DMA should carry, and the least that keeps the bus busy.
#define STEP_MOVED_BYTES (34 * MIB)
#define LEAST_STEP_BYTES (16 * MIB)

enum {
    STEP_POOL_DIVISOR = 8,
    MAX_STEP_CHUNKS = 32,
    LEAST_BANDS = 4,
};

_Static_assert(MAX_STEP_CHUNKS *MAX_GROUPS <= MAX_RUNS, "a step fits in one request");

// A step of the runs of just one chunk in one band.
static struct step step_of_chunk(kvf_op *op, const struct planned_run *runs,
                                 const struct planned_run *end)
{
    const struct plan *plan = &op->plan;
    struct step step = {.op = op, .runs = runs};
    for (const struct planned_run *run = runs;
         run < end && run->chunk == runs->chunk && run->band == runs->band; run++) {
        uint64_t bytes = plan->pages->heads[run->group].head_count * plan_shard_bytes(plan, *run);
        // A load of some layers pins whole shards, which may have all of them. But the bands of one
        // load pin the same shards.
        uint32_t all_layers = plan->space->shape.groups[run->group].layer_count;
        step.moved_bytes += bytes;
        step.pinned_bytes += plan->direction == KV_PACK || op->has_bands
                                 ? bytes
                                 : bytes * all_layers / run->layer_count;
        step.run_count++;
    }
    return step;
}

static kvf_status list_steps(kvf_op *op, uint64_t pool_bytes)
{
    const struct planned_run *run = op->plan.runs.data;
    const struct planned_run *end = run + BUFFER_COUNT(op->plan.runs, struct planned_run);
    struct step *last = NULL;
    while (run < end) {
        struct step step = step_of_chunk(op, run, end);
        run += step.run_count;
        if (last && step.runs->band == last->runs->band &&
            step.runs->chunk - last->runs->chunk < MAX_STEP_CHUNKS &&
            last->moved_bytes + step.moved_bytes <= STEP_MOVED_BYTES &&
            last->pinned_bytes + step.pinned_bytes <= pool_bytes / STEP_POOL_DIVISOR) {
            last->run_count += step.run_count;
            last->moved_bytes += step.moved_bytes;
            last->pinned_bytes += step.pinned_bytes;
            continue;
        }
        last = buffer_extend(&op->steps, sizeof step);
        if (!last) {
            return FAIL_NO_MEMORY();
        }
        *last = step;
    }
    return KVF_OK;
}

// As thin as leaves the steps large. A prefix that may not stay in RAM is one band, or each would
// read all of it from disk again.
static uint32_t choose_band_layers(const kvf_op *op, uint64_t pool_bytes)
{
    const struct plan *plan = &op->plan;
    uint64_t moved_bytes = 0;
    uint64_t pinned_bytes = 0;
    for (uint32_t i = 0; i < op_step_count(op); i++) {
        moved_bytes += op_step(op, i)->moved_bytes;
        pinned_bytes += op_step(op, i)->pinned_bytes;
    }
    uint32_t layer_count = plan->end_layer - plan->first_layer;
    if (pinned_bytes > pool_bytes / 4 * 3) {
        return layer_count;
    }
    uint64_t chunk_count =
        divide_up(plan->end_token, plan->space->shape.chunk_tokens) - plan->first_chunk;
    uint64_t step_bytes = divide_up(moved_bytes * MIN(chunk_count, MAX_STEP_CHUNKS), chunk_count);
    ASSERT(step_bytes > 0);
    return (uint32_t)MIN(divide_up(LEAST_STEP_BYTES * layer_count, step_bytes),
                         divide_up(layer_count, LEAST_BANDS));
}

kvf_status steps_cut(kvf_op *op, uint64_t pool_bytes)
{
    TRY(list_steps(op, pool_bytes));
    if (!(op->flags & KVF_TRANSFER_BY_LAYER)) {
        return KVF_OK;
    }
    uint32_t band_layers = choose_band_layers(op, pool_bytes);
    op->has_bands = band_layers < op->plan.end_layer - op->plan.first_layer;
    buffer_clear(&op->steps);
    TRY(plan_cut_bands(&op->plan, band_layers));
    return list_steps(op, pool_bytes);
}
