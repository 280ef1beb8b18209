// A step's dealings with the store: how large it is, what it asks for, and what the answer means.
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "connectors/transfer/mover.h"
#include "connectors/transfer/op.h"

// About what one DMA should carry.
#define STEP_MOVED_BYTES (34 * MIB)

enum {
    STEP_POOL_DIVISOR = 8,
    MAX_STEP_CHUNKS = 32
};

_Static_assert(MAX_STEP_CHUNKS *MAX_GROUPS <= MAX_RUNS, "a step fits in one request");

// A step of the runs of just one chunk.
static struct step measure_chunk(kvf_op *op, const struct planned_run *runs,
                                 const struct planned_run *end)
{
    const struct plan *plan = &op->plan;
    struct step step = {.op = op, .runs = runs};
    for (const struct planned_run *run = runs; run < end && run->chunk == runs->chunk; run++) {
        const struct planned_group *group = &plan->groups[run->group];
        uint64_t bytes = plan->pages->heads[run->group].head_count *
                         plan_shard_bytes(plan, *run, group->first_layer, group->layer_count);
        // A load of some layers pins whole shards, which may have all of them.
        uint32_t all_layers = plan->space->shape.groups[run->group].layer_count;
        step.moved_bytes += bytes;
        step.pinned_bytes +=
            plan->direction == KV_PACK ? bytes : bytes * all_layers / group->layer_count;
        step.run_count++;
    }
    return step;
}

kvf_status steps_cut(kvf_op *op, uint64_t pool_bytes)
{
    const struct planned_run *run = op->plan.runs.data;
    const struct planned_run *end = run + BUFFER_COUNT(op->plan.runs, struct planned_run);
    struct step *last = NULL;
    while (run < end) {
        struct step step = measure_chunk(op, run, end);
        run += step.run_count;
        if (last && step.runs->chunk - last->runs->chunk < MAX_STEP_CHUNKS &&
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

// Of all the ranks and layer ranges, the one with the model's first layer and head counts tokens.
static uint32_t counted_tokens(const struct plan *plan, struct planned_run run)
{
    uint16_t full_groups = plan->space->groups_with[KVF_ATTENTION_FULL];
    uint32_t counting_group = full_groups != 0 ? (uint32_t)__builtin_ctz(full_groups) : 0;
    if (run.group != counting_group || plan->groups[run.group].first_layer != 0 ||
        plan->pages->heads[run.group].first_head != 0) {
        return 0;
    }
    uint32_t start = run.chunk * plan->space->shape.chunk_tokens;
    return MIN(plan->end_token, start + plan_chunk_tokens(plan, run.chunk)) -
           MAX(plan->first_token, start);
}

static struct shard_run describe_run(const struct plan *plan, struct planned_run run)
{
    return (struct shard_run){
        .key = *plan_key(plan, run.chunk),
        .group = (uint16_t)run.group,
        .first_head = plan->pages->heads[run.group].first_head,
        .head_count = plan->pages->heads[run.group].head_count,
        .first_layer = plan->groups[run.group].first_layer,
        .layer_count = plan->groups[run.group].layer_count,
        .token_count = (uint16_t)plan_chunk_tokens(plan, run.chunk),
        .counted_tokens = (uint16_t)counted_tokens(plan, run),
        .anchor = plan_anchor(plan, run.chunk),
    };
}

static void write_reserve(const struct step *step, struct fetch_request common,
                          struct buffer *output)
{
    const struct plan *plan = &step->op->plan;
    struct reserve_request request = {
        common, plan->space->shape, plan->origin, step->op->generation,
        plan->has_full_layers && step != op_step(step->op, 0) ? step[-1].id : 0};
    BUFFER_PUSH(output, request);
    for (const struct planned_run *run = step->runs; run < step->runs + step->run_count; run++) {
        struct reserve_run item = {describe_run(plan, *run), plan_key(plan, run->chunk)[-1], 0};
        item.shard_bytes = plan_shard_bytes(plan, *run, item.run.first_layer, item.run.layer_count);
        BUFFER_PUSH(output, item);
    }
    buffer_append(output, plan->space->description, strlen(plan->space->description) + 1);
}

void step_write_request(const struct step *step, struct buffer *output)
{
    const kvf_op *op = step->op;
    bool is_load = op->plan.direction == KV_UNPACK;
    struct fetch_request request = {step->run_count, ms_until(op->deadline_ns),
                                    op->mover->numa_node,
                                    is_load || (op->flags & KVF_TRANSFER_WAIT_FOR_ROOM)};
    size_t start = wire_begin(output, is_load ? MESSAGE_FETCH : MESSAGE_RESERVE, step->id, KVF_OK);
    if (is_load) {
        BUFFER_PUSH(output, request);
        for (uint32_t i = 0; i < step->run_count; i++) {
            struct shard_run run = describe_run(&op->plan, step->runs[i]);
            BUFFER_PUSH(output, run);
        }
    } else {
        write_reserve(step, request, output);
    }
    wire_end(output, start);
}

static bool lies_in_one_slab(const struct piece *piece, const struct mapping *mapping)
{
    uint64_t end = piece->offset + piece->shard_bytes;
    return piece->offset > 0 && piece->offset % PAGE_BYTES == 0 && end > piece->offset &&
           end <= mapping->size_bytes &&
           piece->offset / mapping->slab_bytes == (end - 1) / mapping->slab_bytes;
}

static void lay_out_cells(struct step *step, const struct piece *piece)
{
    uint32_t offset = shard_directory_bytes(piece->layer_count);
    for (uint32_t i = 0; i < piece->layer_count; i++) {
        uint32_t raw_bytes = plan_cell_bytes(&step->op->plan, piece->run, piece->first_layer + i);
        struct shard_cell cell = {0, offset, (uint32_t)round_up(raw_bytes, CELL_ALIGNMENT),
                                  raw_bytes, CODEC_RAW};
        BUFFER_PUSH(&step->directory, cell);
        offset += cell.stored_bytes;
    }
}

static bool read_reserved(struct step *step, struct planned_run planned, struct message *grant,
                          const struct mapping *mapping)
{
    const struct plan *plan = &step->op->plan;
    struct shard_run run = describe_run(plan, planned);
    const uint64_t *offsets = MESSAGE_TAKE(grant, uint64_t, run.head_count);
    struct piece piece = {
        .shard_bytes = plan_shard_bytes(plan, planned, run.first_layer, run.layer_count),
        .identity = {run.key, run.group, 0, run.first_layer, run.layer_count, run.token_count},
        .run = planned,
        .first_layer = run.first_layer,
        .layer_count = run.layer_count,
    };
    for (uint16_t i = 0; offsets && i < run.head_count; i++) {
        if (offsets[i] == 0) {
            continue;
        }
        piece.offset = offsets[i];
        piece.identity.head = (uint16_t)(run.first_head + i);
        piece.first_cell = (uint32_t)BUFFER_COUNT(step->directory, struct shard_cell);
        if (!lies_in_one_slab(&piece, mapping)) {
            return false;
        }
        BUFFER_PUSH(&step->pieces, piece);
        lay_out_cells(step, &piece);
    }
    return offsets != NULL;
}

// The pieces must be exactly the heads and layers asked for, in order: a gap would leave pages
// unwritten with no checksum to tell.
static bool read_fetched(struct step *step, struct planned_run planned, struct message *grant,
                         const struct mapping *mapping)
{
    struct shard_run run = describe_run(&step->op->plan, planned);
    uint32_t end_layer = (uint32_t)run.first_layer + run.layer_count;
    for (uint16_t head = run.first_head; head < run.first_head + run.head_count; head++) {
        for (uint32_t layer = run.first_layer; layer < end_layer;) {
            const struct fetched_piece *fetched = MESSAGE_TAKE(grant, struct fetched_piece, 1);
            if (!fetched || fetched->first_layer != layer || fetched->layer_count == 0) {
                return false;
            }
            struct piece piece = {
                .offset = fetched->offset,
                .shard_bytes = fetched->shard_bytes,
                .identity = {run.key, run.group, head, fetched->shard_first_layer,
                             fetched->shard_layer_count, run.token_count},
                .run = planned,
                .first_layer = fetched->first_layer,
                .layer_count = fetched->layer_count,
            };
            layer += piece.layer_count;
            if (layer > end_layer || !lies_in_one_slab(&piece, mapping)) {
                return false;
            }
            BUFFER_PUSH(&step->pieces, piece);
        }
    }
    return true;
}

// A DMA wants each shard whole. A processor wants the heads of a layer one after another, since
// most layouts keep them in the same pages.
static void line_up(struct step *step)
{
    struct piece *pieces = step->pieces.data;
    for (size_t i = BUFFER_COUNT(step->pieces, struct piece), next = 0; i-- > 0; next = i) {
        const struct piece *other = &pieces[next];
        bool joins = next > 0 && !step->op->mover->cuda &&
                     other->run.chunk == pieces[i].run.chunk &&
                     other->run.group == pieces[i].run.group &&
                     other->first_layer == pieces[i].first_layer &&
                     other->layer_count == pieces[i].layer_count;
        pieces[i].abreast = 1 + (joins ? other->abreast : 0);
    }
}

kvf_status step_read_grant(struct step *step, struct message *grant, const struct mapping *mapping)
{
    bool is_load = step->op->plan.direction == KV_UNPACK;
    for (uint32_t i = 0; i < step->run_count; i++) {
        if (!(is_load ? read_fetched : read_reserved)(step, step->runs[i], grant, mapping)) {
            return FAIL(KVF_IO_ERROR, "the store's reply is malformed");
        }
    }
    line_up(step);
    return step->pieces.failed || step->directory.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void step_seal(const struct step *step, uint8_t *pool)
{
    const struct piece *pieces = step->pieces.data;
    const struct shard_cell *cells = step->directory.data;
    for (size_t i = 0; i < BUFFER_COUNT(step->pieces, struct piece); i++) {
        shard_seal(pool + pieces[i].offset, &pieces[i].identity, &cells[pieces[i].first_cell]);
    }
}

void step_free(struct step *step)
{
    buffer_free(&step->pieces);
    buffer_free(&step->directory);
    buffer_free(&step->corrupt);
}
