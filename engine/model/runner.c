#include "engine/model/runner.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "engine/model/draws.h"

// A step of single rows is padded to the size of a graph: 1, 2, 4, or a multiple of GRAPH_STRIDE.
enum {
    GRAPH_STRIDE = 8,
    MAX_GRAPH_ROWS = 256,
    SECTION_ALIGNMENT = 16,
};

// Memory that the device reads, and a copy on the host for each step in flight.
struct staged {
    char *device;
    char *host[MARK_COUNT];
    uint64_t size_bytes;
};

// A step's input goes up in one copy. The places depend on the counts alone, as graphs need.
struct sections {
    uint64_t sequences; // the rows come first
    uint64_t draws;
    uint64_t draw_rows;
    uint64_t blocks;
};

struct runner {
    const struct model *model;
    struct staged input;
    struct staged changes;
    struct staged drawn;
    struct change_list change_list;
    struct graph *graphs[MAX_GRAPH_ROWS + 1]; // by their rows
    uint32_t most_graph_rows;
    uint32_t longest_prefill;
};

static kvf_status stage(const struct model *model, uint64_t size_bytes, struct staged *staged)
{
    staged->size_bytes = size_bytes;
    for (size_t i = 0; i < MARK_COUNT; i++) {
        TRY(model_allocate_host(model, size_bytes, &staged->host[i]));
    }
    return model_allocate(model, size_bytes, &staged->device);
}

static struct sections place_sections(uint32_t rows, uint32_t sequences, uint32_t draws)
{
    struct sections at;
    at.sequences = round_up(rows * sizeof(struct batch_row), SECTION_ALIGNMENT);
    at.draws =
        at.sequences + round_up(sequences * sizeof(struct batch_sequence), SECTION_ALIGNMENT);
    at.draw_rows = at.draws + round_up(draws * sizeof(struct draw), SECTION_ALIGNMENT);
    at.blocks = at.draw_rows + round_up(draws * sizeof(uint32_t), SECTION_ALIGNMENT);
    return at;
}

static kvf_status allocate(struct runner *runner, const struct device_params *limits,
                           uint32_t max_model_len)
{
    const struct model *model = runner->model;
    struct sections at = place_sections(limits->max_rows, limits->max_sequences, limits->max_draws);
    uint64_t table_bytes = divide_up(max_model_len, model->block_tokens) * sizeof(int32_t);
    TRY(stage(model, at.blocks + limits->max_sequences * table_bytes, &runner->input));
    TRY(stage(model, limits->vocabulary_size * sizeof(struct logit_change), &runner->changes));
    TRY(stage(model, limits->max_draws * sizeof(struct drawn), &runner->drawn));
    runner->change_list.places = calloc(limits->vocabulary_size, sizeof(uint32_t));
    return runner->change_list.places ? KVF_OK : FAIL_NO_MEMORY();
}

kvf_status runner_open(const struct model *model, const struct device_params *limits,
                       uint32_t max_model_len, struct runner **opened)
{
    struct runner *runner = calloc(1, sizeof *runner);
    TRY(runner ? KVF_OK : FAIL_NO_MEMORY());
    runner->model = model;
    runner->longest_prefill = MIN(limits->max_rows, max_model_len);
    if (model->ops->graph_begin) {
        runner->most_graph_rows = MIN(limits->max_sequences, MAX_GRAPH_ROWS);
    }
    kvf_status status = allocate(runner, limits, max_model_len);
    if (status != KVF_OK) {
        runner_close(runner);
        return status;
    }
    *opened = runner;
    return KVF_OK;
}

void runner_close(struct runner *runner)
{
    if (runner) {
        buffer_free(&runner->change_list.changes);
        free(runner->change_list.places);
        free(runner);
    }
}

// ---- A step's input ----

struct packer {
    struct batch batch; // its counts
    struct sections at;
    char *host;
    uint32_t draw_places;
    uint32_t block_count;
};

void *runner_input(const struct runner *runner, uint32_t mark)
{
    return runner->input.host[mark];
}

static struct packer start_packing(const struct runner *runner, uint32_t mark, uint32_t rows,
                                   uint32_t sequences, uint32_t draws)
{
    return (struct packer){
        .at = place_sections(rows, sequences, draws),
        .host = runner_input(runner, mark),
        .draw_places = draws,
    };
}

// Returns the sequence's rows, for the caller to fill.
static struct batch_row *add_sequence(struct packer *packer, uint32_t row_count,
                                      uint32_t token_count)
{
    struct batch *batch = &packer->batch;
    struct batch_sequence *sequences = (void *)(packer->host + packer->at.sequences);
    struct batch_row *rows = (struct batch_row *)packer->host + batch->row_count;
    sequences[batch->sequence_count++] = (struct batch_sequence){
        batch->row_count, row_count, token_count, (int32_t)packer->block_count};
    batch->row_count += row_count;
    batch->single_count += row_count == 1;
    batch->most_rows = MAX(batch->most_rows, row_count);
    return rows;
}

static void pack_work(struct runner *runner, struct packer *packer, const struct work *work)
{
    const struct sequence *sequence = work->sequence;
    uint32_t block_tokens = sequence->block_tokens;
    uint32_t end = work->first_token + work->row_count;
    struct batch_row *rows = add_sequence(packer, work->row_count, end);
    for (uint32_t at = work->first_token; at < end; at++) {
        *rows++ = (struct batch_row){
            work->input_draw == NO_DRAW ? (int32_t)sequence->tokens[at] : -1 - work->input_draw,
            at,
            (int32_t)(sequence->blocks[at / block_tokens] * block_tokens + at % block_tokens),
        };
    }
    uint32_t block_count = (uint32_t)divide_up(end, block_tokens);
    int32_t *blocks = (void *)(packer->host + packer->at.blocks);
    memcpy(blocks + packer->block_count, sequence->blocks, block_count * sizeof *blocks);
    packer->block_count += block_count;

    struct draw *draws = (void *)(packer->host + packer->at.draws);
    uint32_t *draw_rows = (void *)(packer->host + packer->at.draw_rows);
    for (uint32_t i = 0; i < work->draw_count; i++) {
        uint32_t from_end = work->draw_count - 1 - i;
        draws[work->first_draw + i] = draw_for(sequence, end - from_end, &runner->change_list);
        draw_rows[work->first_draw + i] = packer->batch.row_count - 1 - from_end;
    }
}

static void pad(struct packer *packer, uint32_t row_count)
{
    while (packer->batch.row_count < row_count) {
        *add_sequence(packer, 1, 0) = (struct batch_row){.slot = NO_SLOT};
    }
}

static struct packed_step end_packing(const struct packer *packer, uint32_t draw_count,
                                      bool has_graph)
{
    return (struct packed_step){packer->batch,
                                draw_count,
                                packer->draw_places,
                                packer->at.blocks + packer->block_count * sizeof(int32_t),
                                0,
                                has_graph};
}

// The memory that it outgrows stays with the device, so it grows by doubling.
static kvf_status upload_changes(struct runner *runner, uint32_t mark)
{
    const struct buffer *changes = &runner->change_list.changes;
    TRY(changes->failed ? FAIL_NO_MEMORY() : KVF_OK);
    if (changes->size > runner->changes.size_bytes) {
        TRY(stage(runner->model, 2 * changes->size, &runner->changes));
    }
    if (changes->size > 0) {
        memcpy(runner->changes.host[mark], changes->data, changes->size);
        runner->model->ops->upload(runner->model->device, runner->changes.device,
                                   runner->changes.host[mark], changes->size);
    }
    return KVF_OK;
}

static uint32_t graph_rows(const struct runner *runner, uint32_t row_count)
{
    uint32_t padded = row_count == 3  ? 4
                      : row_count > 4 ? (uint32_t)round_up(row_count, GRAPH_STRIDE)
                                      : row_count;
    return MIN(padded, runner->most_graph_rows);
}

kvf_status runner_pack(struct runner *runner, const struct schedule *step, uint32_t mark,
                       struct packed_step *packed)
{
    bool has_graph = !step->overlapping && step->row_count == step->work_count &&
                     step->row_count <= runner->most_graph_rows;
    uint32_t rows = has_graph ? graph_rows(runner, step->row_count) : step->row_count;
    struct packer packer = start_packing(runner, mark, rows, has_graph ? rows : step->work_count,
                                         has_graph ? rows : step->draw_count);
    buffer_clear(&runner->change_list.changes);
    for (int singles = 1; singles >= 0; singles--) {
        for (uint32_t i = 0; i < step->work_count; i++) {
            if ((step->works[i].row_count == 1) == singles) {
                pack_work(runner, &packer, &step->works[i]);
            }
        }
    }
    pad(&packer, rows);
    *packed = end_packing(&packer, step->draw_count, has_graph);
    return upload_changes(runner, mark);
}

// ---- Running ----

static struct sections sections_of(const struct packed_step *step)
{
    return place_sections(step->batch.row_count, step->batch.sequence_count, step->draw_places);
}

static void forward(const struct runner *runner, const struct packed_step *step,
                    struct layer_gate gate)
{
    const char *input = runner->input.device;
    struct batch batch = step->batch;
    batch.rows = (const void *)input;
    batch.sequences = (const void *)(input + sections_of(step).sequences);
    batch.blocks = (const void *)(input + sections_of(step).blocks);
    model_forward(runner->model,
                  &(struct pass){batch, (const struct drawn *)runner->drawn.device, gate});
}

// One rank draws for all, so that they cannot come to differ.
static void draw_tokens(const struct runner *runner, const struct packed_step *step, uint32_t mark)
{
    const struct model *model = runner->model;
    const char *input = runner->input.device;
    struct sections at = sections_of(step);
    struct drawn *drawn = (void *)runner->drawn.device;
    model_find_logits(model, (const void *)(input + at.draw_rows), step->draw_count);
    if (model->share.rank == 0) {
        model->ops->sample(model->device, model->logits, (const void *)(input + at.draws),
                           step->draw_count, (const void *)runner->changes.device, drawn);
        model->ops->download(model->device, runner->drawn.host[mark], drawn,
                             step->draw_count * sizeof *drawn);
    }
    model_share_draws(model, drawn, step->draw_count);
}

void runner_launch(const struct runner *runner, const struct packed_step *step, uint32_t mark,
                   struct layer_gate gate)
{
    const struct model *model = runner->model;
    model->ops->upload(model->device, runner->input.device, runner_input(runner, mark),
                       step->input_bytes);
    if (step->has_graph) {
        model->ops->graph_launch(model->device, runner->graphs[step->batch.row_count]);
    } else {
        forward(runner, step, gate);
    }
    if (step->draw_count > 0) {
        draw_tokens(runner, step, mark);
    }
    model->ops->mark(model->device, mark);
}

kvf_status runner_wait(struct runner *runner, uint32_t mark, const struct drawn **drawn)
{
    const struct model *model = runner->model;
    *drawn = (const void *)runner->drawn.host[mark];
    return model_explain(model, model->ops->wait(model->device, mark), "run the model");
}

// ---- Warming up ----

static kvf_status run_on_nothing(struct runner *runner, const struct packer *packer)
{
    struct packed_step step = end_packing(packer, packer->batch.sequence_count, false);
    memset(packer->host + packer->at.draws, 0, step.input_bytes - packer->at.draws);
    runner_launch(runner, &step, 0, (struct layer_gate){0});
    const struct drawn *drawn = NULL;
    return runner_wait(runner, 0, &drawn);
}

static kvf_status warm_up_singles(struct runner *runner, uint32_t row_count)
{
    const struct model *model = runner->model;
    struct packer packer = start_packing(runner, 0, row_count, row_count, row_count);
    pad(&packer, row_count);
    TRY(run_on_nothing(runner, &packer));
    if (!model->ops->graph_begin) {
        return KVF_OK;
    }
    struct packed_step step = end_packing(&packer, 0, false);
    model->ops->graph_begin(model->device);
    forward(runner, &step, (struct layer_gate){0});
    return model_explain(model, model->ops->graph_end(model->device, &runner->graphs[row_count]),
                         "record a graph");
}

// It writes no KV, and attends to whatever the first block holds.
static kvf_status warm_up_prefill(struct runner *runner, struct costs *costs)
{
    uint32_t row_count = runner->longest_prefill;
    struct packer packer = start_packing(runner, 0, row_count, 1, 1);
    struct batch_row *rows = add_sequence(&packer, row_count, row_count);
    for (uint32_t i = 0; i < row_count; i++) {
        rows[i] = (struct batch_row){0, i, NO_SLOT};
    }
    packer.block_count = (uint32_t)divide_up(row_count, runner->model->block_tokens);
    uint64_t start_ns = clock_now_ns();
    TRY(run_on_nothing(runner, &packer));
    if (costs) {
        costs_note_prefill(costs, row_count, clock_now_ns() - start_ns);
    }
    return KVF_OK;
}

// A GPU loads each kernel when it is first used, so the second prefill is the one to time.
kvf_status runner_warm_up(struct runner *runner, struct costs *costs)
{
    TRY(warm_up_singles(runner, 1));
    for (uint32_t rows = 2; rows <= runner->most_graph_rows; rows++) {
        TRY(graph_rows(runner, rows) == rows ? warm_up_singles(runner, rows) : KVF_OK);
    }
    if (runner->most_graph_rows == 0) {
        return KVF_OK;
    }
    TRY(warm_up_prefill(runner, NULL));
    return warm_up_prefill(runner, costs);
}
