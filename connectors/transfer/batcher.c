#include "connectors/transfer/batcher.h"

#include <stdlib.h>

#include "base/status.h"
#include "connectors/transfer/mover.h"
#include "kernels/kv/codec.h"

static const struct piece *piece_at(const struct step *step, struct cell_place place)
{
    return (const struct piece *)step->pieces.data + place.piece;
}

static struct shard_cell *planned_cell(const struct step *step, struct cell_place place)
{
    return (struct shard_cell *)step->directory.data + piece_at(step, place)->first_cell +
           place.layer;
}

static struct cell_place next_place(const struct step *step, struct cell_place place)
{
    const struct piece *piece = piece_at(step, place);
    return place.layer + 1 == piece->layer_count
               ? (struct cell_place){place.piece + piece->abreast, 0}
               : (struct cell_place){place.piece, place.layer + 1};
}

struct cell_place batch_end(const struct step *step, struct cell_place first, uint64_t most_bytes)
{
    uint64_t bytes = 0;
    struct cell_place place = first;
    for (; place.piece < BUFFER_COUNT(step->pieces, struct piece);
         place = next_place(step, place)) {
        const struct piece *piece = piece_at(step, place);
        uint32_t layer = piece->first_layer + place.layer;
        uint32_t in_shard = layer - piece->identity.first_layer;
        uint64_t cell_bytes =
            round_up(plan_cell_bytes(&step->op->plan, piece->run, layer), CELL_ALIGNMENT);
        cell_bytes += in_shard == 0 ? shard_directory_bytes(piece->identity.layer_count) : 0;
        cell_bytes += in_shard + 1 == piece->identity.layer_count ? SHARD_ALIGNMENT : 0;
        cell_bytes *= piece->abreast;
        if (bytes > 0 && bytes + cell_bytes > most_bytes) {
            break;
        }
        bytes += cell_bytes;
    }
    return place;
}

// A shard's directory and its last padding travel with its first and last cell. Shards that lie
// side by side then make one span, and so one DMA.
static uint32_t add_to_spans(struct batcher *batcher, const struct piece *piece, uint32_t layer,
                             const struct shard_cell *cell, uint64_t slab_bytes)
{
    uint64_t begin = cell->offset;
    uint64_t end = begin + cell->stored_bytes;
    bool is_last = layer + 1 == (uint32_t)piece->identity.first_layer + piece->identity.layer_count;
    begin = begin == shard_directory_bytes(piece->identity.layer_count) ? 0 : begin;
    end = is_last ? round_up(end, SHARD_ALIGNMENT) : end;
    struct kv_span span = {piece->offset + begin, end - begin};

    size_t count = BUFFER_COUNT(batcher->spans, struct kv_span);
    struct kv_span *last = count > 0 ? (struct kv_span *)batcher->spans.data + count - 1 : NULL;
    if (last && last->offset + last->size_bytes == span.offset && span.offset % slab_bytes != 0) {
        last->size_bytes += span.size_bytes;
        return (uint32_t)count - 1;
    }
    BUFFER_PUSH(&batcher->spans, span);
    return (uint32_t)count;
}

// All the cells of a chunk that one table addresses share their slots.
static uint32_t find_slots(struct batcher *batcher, const struct plan *plan, struct planned_run run,
                           uint32_t table)
{
    if (batcher->slots_chunk != run.chunk) {
        batcher->slots_chunk = run.chunk;
        batcher->listed_tables = 0;
    }
    if (!(batcher->listed_tables >> table & 1)) {
        batcher->listed_tables |= (uint64_t)1 << table;
        batcher->first_slots[table] = (uint32_t)BUFFER_COUNT(batcher->slots, int32_t);
        int32_t *slots =
            buffer_extend(&batcher->slots, plan_cell_entries(plan, run) * sizeof *slots);
        if (slots) {
            plan_list_slots(plan, run, table, slots);
        }
    }
    return batcher->first_slots[table];
}

void note_corrupt(struct buffer *corrupt, uint64_t piece)
{
    const uint64_t *noted = corrupt->data;
    for (size_t i = 0; i < BUFFER_COUNT(*corrupt, uint64_t); i++) {
        if (noted[i] == piece) {
            return;
        }
    }
    BUFFER_PUSH(corrupt, piece);
}

// A state layer's cell is one entry, whatever the chunk's length, and is never coded.
static bool may_be_coded(const struct plan *plan, const struct piece *piece, uint32_t layer)
{
    const kvf_layer_spec *spec = &namespace_layer(plan->space, piece->run.group, layer)->spec;
    return spec->attention != KVF_ATTENTION_STATE && codec_takes(spec->entry_bytes);
}

static void add_cell(struct batcher *batcher, const struct step *step, struct cell_place place,
                     const struct mapping *mapping)
{
    const struct plan *plan = &step->op->plan;
    const struct piece *piece = piece_at(step, place);
    uint32_t layer = piece->first_layer + place.layer;
    struct shard_cell stored;
    if (step->state == STEP_MEASURING && !may_be_coded(plan, piece, layer)) {
        return;
    }
    if (plan->direction == KV_PACK) {
        stored = *planned_cell(step, place);
    } else if (!shard_find_cell(mapping->memory + piece->offset, piece->shard_bytes,
                                &piece->identity, layer, &stored) ||
               stored.raw_bytes != plan_cell_bytes(plan, piece->run, layer) ||
               (stored.codec != CODEC_RAW && !may_be_coded(plan, piece, layer))) {
        note_corrupt(&batcher->corrupt, place.piece);
        return;
    }
    const kvf_pages *pages = plan->pages;
    uint32_t own_layer = plan->space->groups[piece->run.group].layers[layer] - pages->first_layer;
    struct kv_cell cell = {
        .offset = piece->offset + stored.offset,
        .seed = cell_seed(&piece->identity, layer),
        .checksum = stored.checksum,
        .coded_bytes = stored.codec == CODEC_RAW ? 0 : stored.stored_bytes,
        .first_slot = find_slots(batcher, plan, piece->run, pages->layer_tables[own_layer]),
        .layer = (uint16_t)own_layer,
        .head = (uint16_t)(piece->identity.head - pages->heads[piece->run.group].first_head),
        .token_count = (uint16_t)plan_cell_entries(plan, piece->run),
    };
    if (step->op->mover->cuda && step->state == STEP_MOVING) {
        cell.span = add_to_spans(batcher, piece, layer, &stored, mapping->slab_bytes);
    }
    BUFFER_PUSH(&batcher->cells, cell);
    BUFFER_PUSH(&batcher->places, place);
    buffer_extend(&batcher->results, sizeof(uint64_t));
}

#define BUFFERS_OF(batcher)                                                                        \
    {                                                                                              \
        &(batcher)->cells, &(batcher)->places, &(batcher)->slots, &(batcher)->spans,               \
            &(batcher)->results, &(batcher)->corrupt                                               \
    }

kvf_status batcher_build(struct batcher *batcher, const struct step *step, struct cell_place first,
                         struct cell_place end, struct mapping *mapping, struct kv_batch *batch)
{
    struct buffer *buffers[] = BUFFERS_OF(batcher);
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        buffer_clear(buffers[i]);
    }
    batcher->listed_tables = 0;
    for (struct cell_place place = first; place.piece != end.piece || place.layer != end.layer;
         place = next_place(step, place)) {
        for (uint32_t i = 0; i < piece_at(step, place)->abreast; i++) {
            add_cell(batcher, step, (struct cell_place){place.piece + i, place.layer}, mapping);
        }
    }
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        TRY(buffers[i]->failed ? FAIL_NO_MEMORY() : KVF_OK);
    }
    const kvf_op *op = step->op;
    if (!op->mover->cuda && !batcher->scratch) {
        batcher->scratch = aligned_alloc(CELL_ALIGNMENT, CODEC_MAX_CELL_BYTES);
        TRY(batcher->scratch ? KVF_OK : FAIL_NO_MEMORY());
    }
    *batch = (struct kv_batch){
        .direction = op->plan.direction,
        .pool = mapping->memory,
        .layers = op->plan.pages->layers,
        .layer_count = op->plan.pages->layer_count,
        .cells = batcher->cells.data,
        .cell_count = (uint32_t)BUFFER_COUNT(batcher->cells, struct kv_cell),
        .slots = batcher->slots.data,
        .slot_count = (uint32_t)BUFFER_COUNT(batcher->slots, int32_t),
        .spans = batcher->spans.data,
        .span_count = (uint32_t)BUFFER_COUNT(batcher->spans, struct kv_span),
        .results = batcher->results.data,
        .scratch = batcher->scratch,
        .measures = step->state == STEP_MEASURING,
        .pinned = true,
        .awaited = step == op_step(op, op_step_count(op) - 1) &&
                   end.piece == BUFFER_COUNT(step->pieces, struct piece),
    };
    for (uint32_t i = 0; i < batch->span_count; i++) {
        batch->pinned &= mapping_is_pinned(mapping, batch->spans[i].offset);
    }
    return KVF_OK;
}

kvf_status batcher_finish(struct batcher *batcher, const struct step *step)
{
    const struct kv_cell *cells = batcher->cells.data;
    const struct cell_place *places = batcher->places.data;
    const uint64_t *results = batcher->results.data;
    for (size_t i = 0; i < BUFFER_COUNT(batcher->cells, struct kv_cell); i++) {
        if (step->state == STEP_MEASURING) {
            struct shard_cell *cell = planned_cell(step, places[i]);
            cell->codec = results[i] < cell->stored_bytes ? CODEC_EXPONENTS : CODEC_RAW;
            cell->stored_bytes = (uint32_t)MIN(results[i], cell->stored_bytes);
        } else if (step->op->plan.direction == KV_PACK) {
            planned_cell(step, places[i])->checksum = results[i];
        } else if (results[i] != cells[i].checksum) {
            note_corrupt(&batcher->corrupt, places[i].piece);
        }
    }
    return batcher->corrupt.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void batcher_free(struct batcher *batcher)
{
    struct buffer *buffers[] = BUFFERS_OF(batcher);
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        buffer_free(buffers[i]);
    }
    free(batcher->scratch);
}
