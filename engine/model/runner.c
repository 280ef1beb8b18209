#include "engine/model/runner.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"

// A step of single rows is padded to the size of a graph: 1, 2, 4, or a multiple of GRAPH_STRIDE.
enum {
    GRAPH_STRIDE = 8,
    MAX_GRAPH_ROWS = 256,
};

// Memory that the device reads, and a copy on the host for each step in flight.
struct staged {
    char *device;
    char *host[MARK_COUNT];
    uint64_t size_bytes;
};

struct runner {
    const struct model *model;
    struct staged input;
    struct staged changes;
    struct staged drawn;
    struct staged losses; // one float, which counts the ranks that lost keys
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

static kvf_status allocate(struct runner *runner, const struct device_params *limits,
                           uint32_t max_model_len)
{
    const struct model *model = runner->model;
    TRY(stage(model, input_most_bytes(&model->cache.shape, limits, max_model_len), &runner->input));
    TRY(stage(model, sizeof(float), &runner->losses));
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

void *runner_input(const struct runner *runner, uint32_t mark)
{
    return runner->input.host[mark];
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
    bool is_streaming = step->streaming && step->streaming->far_count > 0;
    bool has_graph = !step->overlapping && !is_streaming && step->row_count == step->work_count &&
                     step->row_count <= runner->most_graph_rows;
    buffer_clear(&runner->change_list.changes);
    *packed = input_pack(&runner->model->cache.shape, step,
                         has_graph ? graph_rows(runner, step->row_count) : 0, &runner->change_list,
                         runner_input(runner, mark));
    return upload_changes(runner, mark);
}

// ---- Running ----

static void forward(const struct runner *runner, const struct packed_step *step,
                    struct kv_sources sources)
{
    struct pass pass = {.previous = (const struct drawn *)runner->drawn.device,
                        .far = &step->far,
                        .sources = sources};
    input_batches(&runner->model->cache.shape, step, runner->input.device, pass.batches);
    model_forward(runner->model, &pass);
}

static void count_losses(const struct runner *runner, const struct far_keys *far, uint32_t mark)
{
    const struct model *model = runner->model;
    float *losses = (void *)runner->losses.host[mark];
    *losses = far->end && !far->end(far->context) ? 1 : 0;
    if (far->end && model->collective) {
        model->ops->upload(model->device, runner->losses.device, losses, sizeof *losses);
        model_with_all_ranks(model, COLLECTIVE_SUM, DTYPE_FLOAT32, runner->losses.device, 1);
        model->ops->download(model->device, losses, runner->losses.device, sizeof *losses);
    }
}

// One rank draws for all, so that they cannot come to differ.
static void draw_tokens(const struct runner *runner, const struct packed_step *step, uint32_t mark)
{
    const struct model *model = runner->model;
    const char *input = runner->input.device;
    struct sections at = input_sections(&model->cache.shape, step);
    struct drawn *drawn = (void *)runner->drawn.device;
    model_find_logits(model, (const void *)(input + at.draw_rows), step->draw_count);
    if (model->share.rank == 0) {
        model->ops->sample(model->device, model->logits, (const void *)(input + at.draws),
                           step->draw_count, (const void *)runner->changes.device, drawn);
        model->ops->download(model->device, runner->drawn.host[mark], drawn,
                             step->draw_count * sizeof *drawn);
    }
    // A broadcast only copies, so any words pass as floats.
    model_with_all_ranks(model, COLLECTIVE_BROADCAST, DTYPE_FLOAT32, drawn,
                         step->draw_count * sizeof *drawn / sizeof(float));
}

void runner_launch(const struct runner *runner, const struct packed_step *step, uint32_t mark,
                   struct kv_sources sources)
{
    const struct model *model = runner->model;
    model->ops->upload(model->device, runner->input.device, runner_input(runner, mark),
                       step->input_bytes);
    if (step->has_graph) {
        model->ops->graph_launch(model->device, runner->graphs[step->batch.row_count]);
    } else {
        forward(runner, step, sources);
    }
    count_losses(runner, &sources.far, mark);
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

bool runner_lost_keys(const struct runner *runner, uint32_t mark)
{
    return *(const float *)runner->losses.host[mark] > 0;
}

// ---- Warming up ----

static kvf_status run_on_nothing(struct runner *runner, const struct packed_step *step)
{
    runner_launch(runner, step, 0, (struct kv_sources){0});
    const struct drawn *drawn = NULL;
    return runner_wait(runner, 0, &drawn);
}

static kvf_status warm_up_singles(struct runner *runner, uint32_t row_count)
{
    const struct model *model = runner->model;
    struct packed_step step =
        input_pack_padding(&model->cache.shape, row_count, runner_input(runner, 0));
    TRY(run_on_nothing(runner, &step));
    if (!model->ops->graph_begin) {
        return KVF_OK;
    }
    model->ops->graph_begin(model->device);
    forward(runner, &step, (struct kv_sources){0});
    return model_explain(model, model->ops->graph_end(model->device, &runner->graphs[row_count]),
                         "record a graph");
}

static kvf_status warm_up_prefill(struct runner *runner, struct costs *costs)
{
    uint32_t row_count = runner->longest_prefill;
    struct packed_step step =
        input_pack_prompt(&runner->model->cache.shape, row_count, runner_input(runner, 0));
    uint64_t start_ns = clock_now_ns();
    TRY(run_on_nothing(runner, &step));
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
