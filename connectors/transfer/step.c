// A step's dealings with the store: what it asks for, and what the answer means.
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "connectors/transfer/mover.h"
#include "connectors/transfer/op.h"

// Of all the ranks and layer ranges, the one with the model's first layer and head counts tokens.
static uint32_t counted_tokens(const struct plan *plan, struct planned_run run)
{
    uint16_t full_groups = plan->space->groups_with[KVF_ATTENTION_FULL];
    uint32_t counting_group = full_groups != 0 ? (uint32_t)__builtin_ctz(full_groups) : 0;
    if (plan->is_repeated || run.group != counting_group || run.first_layer != 0 ||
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
        .group = run.group,
        .first_head = plan->pages->heads[run.group].first_head,
        .head_count = plan->pages->heads[run.group].head_count,
        .first_layer = run.first_layer,
        .layer_count = run.layer_count,
        .token_count = (uint16_t)plan_chunk_tokens(plan, run.chunk),
        .counted_tokens = (uint16_t)counted_tokens(plan, run),
        .anchor = plan_anchor(plan, run.chunk),
    };
}

static struct piece piece_of(const struct shard_run *run, struct planned_run planned, uint16_t head)
{
    return (struct piece){
        .identity = {run->key, run->group, head, run->first_layer, run->layer_count,
                     run->token_count},
        .run = planned,
        .first_layer = run->first_layer,
        .layer_count = run->layer_count,
    };
}

static bool are_of_one_run(const struct piece *piece, const struct piece *other)
{
    return piece->run.chunk == other->run.chunk && piece->run.group == other->run.group;
}

// A DMA wants each shard whole. A processor wants the heads of a layer one after another, since
// most layouts keep them in the same pages.
static kvf_status line_up(struct step *step)
{
    struct piece *pieces = step->pieces.data;
    for (size_t i = BUFFER_COUNT(step->pieces, struct piece), next = 0; i-- > 0; next = i) {
        const struct piece *other = &pieces[next];
        bool joins = next > 0 && !step->op->mover->cuda && are_of_one_run(&pieces[i], other) &&
                     other->first_layer == pieces[i].first_layer &&
                     other->layer_count == pieces[i].layer_count;
        pieces[i].abreast = 1 + (joins ? other->abreast : 0);
    }
    step->next = (struct cell_place){0};
    return step->pieces.failed || step->directory.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

kvf_status step_list_shards(struct step *step)
{
    const struct plan *plan = &step->op->plan;
    for (const struct planned_run *at = step->runs; at < step->runs + step->run_count; at++) {
        struct shard_run run = describe_run(plan, *at);
        for (uint16_t head = run.first_head; head < run.first_head + run.head_count; head++) {
            struct piece piece = piece_of(&run, *at, head);
            piece.first_cell = (uint32_t)BUFFER_COUNT(step->directory, struct shard_cell);
            BUFFER_PUSH(&step->pieces, piece);
            for (uint32_t i = 0; i < run.layer_count; i++) {
                uint32_t raw_bytes = plan_cell_bytes(plan, *at, run.first_layer + i);
                struct shard_cell cell = {0, 0, (uint32_t)round_up(raw_bytes, CELL_ALIGNMENT),
                                          raw_bytes, CODEC_RAW};
                BUFFER_PUSH(&step->directory, cell);
            }
        }
    }
    return line_up(step);
}

static void lay_out_cells(const struct step *step, struct piece *piece)
{
    struct shard_cell *cells = (struct shard_cell *)step->directory.data + piece->first_cell;
    uint32_t offset = shard_directory_bytes(piece->layer_count);
    for (uint32_t i = 0; i < piece->layer_count; i++) {
        cells[i].offset = offset;
        offset += cells[i].stored_bytes;
    }
    piece->shard_bytes = round_up(offset, SHARD_ALIGNMENT);
}

// Returns how many runs it has written.
static uint32_t write_reserve_runs(const struct step *step, struct buffer *output)
{
    const struct plan *plan = &step->op->plan;
    struct piece *pieces = step->pieces.data;
    size_t piece_count = BUFFER_COUNT(step->pieces, struct piece);
    for (size_t i = 0; i < piece_count; i++) {
        lay_out_cells(step, &pieces[i]);
    }
    uint32_t run_count = 0;
    for (size_t first = 0, end = 0; first < piece_count; first = end, run_count++) {
        const struct piece *piece = &pieces[first];
        while (end < piece_count && are_of_one_run(piece, &pieces[end]) &&
               pieces[end].shard_bytes == piece->shard_bytes) {
            end++;
        }
        struct reserve_run item = {describe_run(plan, piece->run),
                                   plan_key(plan, piece->run.chunk)[-1], piece->shard_bytes};
        item.run.first_head = piece->identity.head;
        item.run.head_count = (uint16_t)(end - first);
        BUFFER_PUSH(output, item);
    }
    return run_count;
}

static void write_reserve(const struct step *step, struct fetch_request common,
                          struct buffer *output)
{
    const struct plan *plan = &step->op->plan;
    struct reserve_request request = {
        common, plan->space->shape, plan->origin, step->op->generation,
        plan->has_full_layers && step != op_step(step->op, 0) ? step[-1].id : 0};
    size_t start = output->size;
    BUFFER_PUSH(output, request);
    request.common.run_count = write_reserve_runs(step, output);
    buffer_append(output, plan->space->description, strlen(plan->space->description) + 1);
    if (!output->failed) {
        memcpy((uint8_t *)output->data + start, &request, sizeof request);
    }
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

// Leaves out the shards that the store has.
static bool read_reserved(struct step *step, struct message *grant, const struct mapping *mapping)
{
    struct piece *pieces = step->pieces.data;
    size_t count = BUFFER_COUNT(step->pieces, struct piece);
    const uint64_t *offsets = MESSAGE_TAKE(grant, uint64_t, count);
    size_t kept = 0;
    for (size_t i = 0; offsets && i < count; i++) {
        pieces[i].offset = offsets[i];
        if (offsets[i] != 0 && !lies_in_one_slab(&pieces[i], mapping)) {
            return false;
        }
        pieces[kept] = pieces[i];
        kept += offsets[i] != 0;
    }
    step->pieces.size = kept * sizeof *pieces;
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
            struct piece piece = piece_of(&run, planned, head);
            piece.offset = fetched->offset;
            piece.shard_bytes = fetched->shard_bytes;
            piece.identity.first_layer = fetched->shard_first_layer;
            piece.identity.layer_count = fetched->shard_layer_count;
            piece.first_layer = fetched->first_layer;
            piece.layer_count = fetched->layer_count;
            layer += piece.layer_count;
            if (layer > end_layer || !lies_in_one_slab(&piece, mapping)) {
                return false;
            }
            BUFFER_PUSH(&step->pieces, piece);
        }
    }
    return true;
}

kvf_status step_read_grant(struct step *step, struct message *grant, const struct mapping *mapping)
{
    bool is_load = step->op->plan.direction == KV_UNPACK;
    bool is_sound = is_load || read_reserved(step, grant, mapping);
    for (uint32_t i = 0; is_load && is_sound && i < step->run_count; i++) {
        is_sound = read_fetched(step, step->runs[i], grant, mapping);
    }
    return is_sound ? line_up(step) : FAIL(KVF_IO_ERROR, "the store's reply is malformed");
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
