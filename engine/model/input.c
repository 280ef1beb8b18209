#include "engine/model/input.h"

#include <string.h>

#include "base/util.h"

enum {
    SECTION_ALIGNMENT = 16
};

static struct sections place_sections(const struct cache_shape *shape, uint32_t rows,
                                      uint32_t sequences, uint32_t draws)
{
    struct sections at;
    at.sequences = round_up(rows * sizeof(struct batch_row), SECTION_ALIGNMENT);
    at.table_bytes =
        at.sequences + round_up(sequences * sizeof(struct batch_sequence), SECTION_ALIGNMENT);
    at.draws = at.table_bytes * shape->table_count;
    at.draw_rows = at.draws + round_up(draws * sizeof(struct draw), SECTION_ALIGNMENT);
    at.blocks = at.draw_rows + round_up(draws * sizeof(uint32_t), SECTION_ALIGNMENT);
    return at;
}

struct sections input_sections(const struct cache_shape *shape, const struct packed_step *step)
{
    return place_sections(shape, step->batch.row_count, step->batch.sequence_count,
                          step->draw_places);
}

uint64_t input_most_bytes(const struct cache_shape *shape, const struct device_params *limits,
                          uint32_t max_model_len)
{
    uint64_t entries = 0;
    for (uint32_t table = 0; table < shape->table_count; table++) {
        uint32_t window = shape->window_tokens[table];
        uint32_t tokens = window ? MIN(max_model_len, window + limits->max_rows) : max_model_len;
        entries += limits->max_sequences * (divide_up(tokens, shape->block_tokens) + 1);
    }
    return place_sections(shape, limits->max_rows, limits->max_sequences, limits->max_draws)
               .blocks +
           entries * sizeof(int32_t);
}

void input_batches(const struct cache_shape *shape, const struct packed_step *step,
                   const char *input, struct batch *batches)
{
    struct sections at = input_sections(shape, step);
    for (uint32_t table = 0; table < shape->table_count; table++) {
        const char *part = input + table * at.table_bytes;
        batches[table] = step->batch;
        batches[table].rows = (const void *)part;
        batches[table].sequences = (const void *)(part + at.sequences);
        batches[table].blocks = (const void *)(input + at.blocks);
    }
}

// ---- Packing ----

struct packer {
    const struct cache_shape *shape;
    struct packed_step step;
    struct sections at;
    char *input;
    uint32_t block_count;
};

static struct packer start_packing(const struct cache_shape *shape, char *input, uint32_t rows,
                                   uint32_t sequences, uint32_t draws)
{
    return (struct packer){
        shape, {.draw_places = draws}, place_sections(shape, rows, sequences, draws), input, 0};
}

// Adds a sequence to one table's batch, whose entries from `first_block` on are the next to be
// packed. Returns its rows, for the caller to fill.
static struct batch_row *add_to_table(struct packer *packer, uint32_t table, uint32_t row_count,
                                      uint32_t token_count, uint32_t first_block)
{
    const struct batch *batch = &packer->step.batch;
    char *part = packer->input + table * packer->at.table_bytes;
    struct batch_sequence *sequences = (void *)(part + packer->at.sequences);
    sequences[batch->sequence_count] =
        (struct batch_sequence){batch->row_count, row_count, token_count,
                                (int32_t)packer->block_count - (int32_t)first_block};
    return (struct batch_row *)part + batch->row_count;
}

static void count_sequence(struct batch *batch, uint32_t row_count)
{
    batch->single_count += row_count == 1 && batch->single_count == batch->sequence_count;
    batch->sequence_count++;
    batch->row_count += row_count;
    batch->most_rows = MAX(batch->most_rows, row_count);
}

static void pack_table(struct packer *packer, const struct work *work, uint32_t table)
{
    const struct sequence *sequence = work->sequence;
    const int32_t *blocks = sequence_table(sequence, table);
    uint32_t block_tokens = packer->shape->block_tokens;
    uint32_t window = packer->shape->window_tokens[table];
    uint32_t end = work->first_token + work->row_count;
    uint32_t first_seen =
        window ? work->first_token - MIN(work->first_token, window - 1) : sequence->far_count;
    uint32_t first_block = first_seen / block_tokens;
    struct batch_row *rows = add_to_table(packer, table, work->row_count, end, first_block);
    for (uint32_t at = work->first_token; at < end; at++) {
        *rows++ = (struct batch_row){
            work->input_draw == NO_DRAW ? (int32_t)sequence->tokens[at] : -1 - work->input_draw,
            at,
            (int32_t)(blocks[at / block_tokens] * block_tokens + at % block_tokens),
        };
    }
    uint32_t count = (uint32_t)divide_up(end, block_tokens) - first_block;
    memcpy((int32_t *)(packer->input + packer->at.blocks) + packer->block_count,
           blocks + first_block, count * sizeof *blocks);
    packer->step.far.near_blocks[table] = (int32_t)packer->block_count;
    packer->block_count += count;
}

static void pack_work(struct packer *packer, const struct work *work, struct change_list *changes)
{
    for (uint32_t table = 0; table < packer->shape->table_count; table++) {
        pack_table(packer, work, table);
    }
    count_sequence(&packer->step.batch, work->row_count);
    struct draw *draws = (void *)(packer->input + packer->at.draws);
    uint32_t *draw_rows = (void *)(packer->input + packer->at.draw_rows);
    for (uint32_t i = 0; i < work->draw_count; i++) {
        uint32_t from_end = work->draw_count - 1 - i;
        uint32_t position = work->first_token + work->row_count - from_end;
        draws[work->first_draw + i] = draw_for(work->sequence, position, changes);
        draw_rows[work->first_draw + i] = packer->step.batch.row_count - 1 - from_end;
    }
}

static struct packed_step end_packing(struct packer *packer, uint32_t row_count,
                                      uint32_t draw_count)
{
    while (packer->step.batch.row_count < row_count) {
        for (uint32_t table = 0; table < packer->shape->table_count; table++) {
            *add_to_table(packer, table, 1, 0, 0) = (struct batch_row){.slot = NO_SLOT};
        }
        count_sequence(&packer->step.batch, 1);
    }
    packer->step.draw_count = draw_count;
    packer->step.input_bytes = packer->at.blocks + packer->block_count * sizeof(int32_t);
    return packer->step;
}

enum place {
    PLACE_SINGLE,
    PLACE_OTHER,
    PLACE_FAR,
    PLACES,
};

static enum place place_of(const struct work *work)
{
    return work->sequence->far_count > 0 ? PLACE_FAR
           : work->row_count == 1        ? PLACE_SINGLE
                                         : PLACE_OTHER;
}

struct packed_step input_pack(const struct cache_shape *shape, const struct schedule *step,
                              uint32_t graph_rows, struct change_list *changes, char *input)
{
    struct packer packer =
        start_packing(shape, input, MAX(graph_rows, step->row_count),
                      MAX(graph_rows, step->work_count), MAX(graph_rows, step->draw_count));
    packer.step.has_graph = graph_rows > 0;
    for (enum place place = 0; place < PLACES; place++) {
        for (const struct work *work = step->works; work < step->works + step->work_count; work++) {
            if (place_of(work) != place) {
                continue;
            }
            if (place == PLACE_FAR) {
                packer.step.far = (struct far_sequence){
                    work->sequence->far_count, work->row_count, work->first_token + work->row_count,
                    .near_most_rows = packer.step.batch.most_rows};
            }
            pack_work(&packer, work, changes);
        }
    }
    return end_packing(&packer, graph_rows, step->draw_count);
}

// Zeros are greedy draws from the first row, and tables of the first block.
static struct packed_step end_with_zeros(struct packer *packer, uint32_t row_count)
{
    struct packed_step step = end_packing(packer, row_count, packer->step.draw_places);
    memset(packer->input + packer->at.draws, 0, step.input_bytes - packer->at.draws);
    return step;
}

struct packed_step input_pack_padding(const struct cache_shape *shape, uint32_t row_count,
                                      char *input)
{
    struct packer packer = start_packing(shape, input, row_count, row_count, row_count);
    return end_with_zeros(&packer, row_count);
}

struct packed_step input_pack_prompt(const struct cache_shape *shape, uint32_t row_count,
                                     char *input)
{
    struct packer packer = start_packing(shape, input, row_count, 1, 1);
    for (uint32_t table = 0; table < shape->table_count; table++) {
        struct batch_row *rows = add_to_table(&packer, table, row_count, row_count, 0);
        for (uint32_t i = 0; i < row_count; i++) {
            rows[i] = (struct batch_row){0, i, NO_SLOT};
        }
    }
    count_sequence(&packer.step.batch, row_count);
    packer.block_count = (uint32_t)divide_up(row_count, shape->block_tokens);
    return end_with_zeros(&packer, row_count);
}
