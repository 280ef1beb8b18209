// All the operations in a model's order: replayed from a graph, and on the CPU cut up in every way.
#include <math.h>
#include <string.h>

#include "tests/support/model_scene.h"

enum {
    HIDDEN = 16,
    INNER = 648, // more than the CPU sums in one slice
    VOCABULARY = 37,
    MOST_ROWS = 210,
    SEQUENCES = 3,
    PLAIN_DIM = 8, // of a query, for a latent shape
};

#define EPSILON 1e-5F

static const uint32_t token_counts[SEQUENCES] = {200, 70, 9};

static struct device_params params_for(const struct attention_shape *shape)
{
    return (struct device_params){.max_rows = MOST_ROWS,
                                  .max_draws = MOST_ROWS,
                                  .max_width = MAX(INNER, shape->head_count * value_dim(shape)),
                                  .head_count = shape->head_count,
                                  .head_dim = shape->head_dim,
                                  .vocabulary_size = VOCABULARY};
}

// One layer, which draws a token from every row.
struct model {
    struct paging paging;
    const struct weight *table, *norm, *head_norm, *qkv, *bias, *output, *gate_up, *down;
    const struct weight *to_latents, *to_queries; // for a latent shape, whose `qkv` is absorbed
    const float *frequencies;
    const uint32_t *all_rows;
    const struct draw *draws;
    struct drawn *drawn;
    float *angles, *logits;
    void *residual, *hidden, *wide, *inner, *latents, *queries;
};

static void *make_rows(size_t width)
{
    return poisoned_memory(MOST_ROWS * width * sizeof(float));
}

static uint32_t rope_dim(const struct attention_shape *shape)
{
    return shape->head_dim - shape->latent_dim;
}

static struct model make_model(struct attention_shape shape)
{
    uint32_t qkv_width = query_row_width(&shape);
    uint32_t attended_width = shape.head_count * value_dim(&shape);
    float frequencies[MAX_HEAD_DIM / 2];
    uint32_t all_rows[MOST_ROWS];
    struct draw draws[MOST_ROWS];
    for (size_t i = 0; i < COUNT_OF(frequencies); i++) {
        frequencies[i] = powf(0.5F, (float)i);
    }
    for (uint32_t i = 0; i < MOST_ROWS; i++) {
        all_rows[i] = i;
        draws[i] = (struct draw){.top_p = 1};
    }
    shape.scale = 0.3F;
    struct model model = {.paging = make_paging(shape, token_counts, SEQUENCES)};
    model.table = make_matrix(VOCABULARY, HIDDEN).weight;
    model.norm = make_vector(HIDDEN, 1).weight;
    model.head_norm = make_vector(value_dim(&shape), 1).weight;
    model.qkv = make_matrix(qkv_width, HIDDEN).weight;
    model.bias = make_vector(qkv_width, 0).weight;
    model.output = make_matrix(HIDDEN, attended_width).weight;
    model.gate_up = make_matrix(2 * INNER, HIDDEN).weight;
    model.down = make_matrix(HIDDEN, INNER).weight;
    model.frequencies = upload(frequencies, sizeof frequencies);
    model.all_rows = upload(all_rows, sizeof all_rows);
    model.draws = upload(draws, sizeof draws);
    model.drawn = poisoned_memory(MOST_ROWS * sizeof *model.drawn);
    model.angles = make_rows(rope_dim(&shape));
    model.logits = make_rows(VOCABULARY);
    model.residual = make_rows(HIDDEN);
    model.hidden = make_rows(HIDDEN);
    model.wide = make_rows(MAX(2 * INNER, qkv_width));
    model.inner = make_rows(MAX(INNER, attended_width));
    if (shape.latent_dim) {
        uint32_t queries_width = shape.head_count * (PLAIN_DIM + rope_dim(&shape));
        model.to_latents = make_matrix(shape.head_dim, HIDDEN).weight;
        model.to_queries = make_matrix(queries_width, HIDDEN).weight;
        model.latents = make_rows(shape.head_dim);
        model.queries = make_rows(queries_width);
    }
    return model;
}

static void run_step(const struct model *model, const struct batch *batch)
{
    const struct model_ops *ops = rig.ops;
    struct device *device = rig.device;
    const struct attention_shape *shape = &model->paging.shape;
    void *pages = model->paging.pages.memory;
    uint32_t rows = batch->row_count;
    ops->embed(device, batch, model->table, model->drawn, model->residual);
    ops->rope_angles(device, batch, model->frequencies, rope_dim(shape) / 2, 1, model->angles);
    ops->add_norm(device, model->residual, NULL, model->norm, EPSILON, rows, model->hidden);
    ops->linear(device, model->hidden, model->qkv, model->bias, rows, model->wide);
    if (shape->latent_dim) {
        ops->linear(device, model->hidden, model->to_latents, NULL, rows, model->latents);
        ops->linear(device, model->hidden, model->to_queries, NULL, rows, model->queries);
        struct latent_rows parts = {model->latents, model->queries, model->wide, PLAIN_DIM};
        ops->latent_write(device, batch, shape, model->angles, model->head_norm, EPSILON, parts,
                          pages);
    } else {
        ops->rope_write(device, batch, shape, model->angles, model->head_norm, model->head_norm,
                        EPSILON, model->wide, pages);
    }
    ops->attend(device, batch, shape, model->wide, pages, model->inner);
    ops->linear(device, model->inner, model->output, NULL, rows, model->hidden);
    ops->add_norm(device, model->residual, model->hidden, model->norm, EPSILON, rows, model->inner);
    ops->linear(device, model->inner, model->gate_up, NULL, rows, model->wide);
    ops->gate(device, model->wide, INNER, rows, model->inner);
    ops->linear(device, model->inner, model->down, NULL, rows, model->hidden);
    ops->logits(device, model->hidden, model->all_rows, rows, model->table, model->logits);
    ops->sample(device, model->logits, model->draws, rows, NULL, model->drawn);
}

static const float *download_logits(const struct model *model, size_t row_count)
{
    const float *logits = download(model->logits, row_count * VOCABULARY * sizeof *logits);
    for (size_t i = 0; i < row_count * VOCABULARY; i++) {
        assert_true(isfinite(logits[i]));
    }
    return logits;
}

static const float *run_chunks(const struct model *model, const struct chunk *chunks,
                               uint32_t count)
{
    struct test_batch batch = make_batch(&model->paging, chunks, count);
    run_step(model, &batch.device);
    return download_logits(model, batch.host.row_count);
}

static void expect_same_bits(const struct attention_shape *shape, const float *actual,
                             const float *expected, size_t row_count)
{
    for (size_t i = 0; i < row_count * VOCABULARY; i++) {
        if (memcmp((const char *)&actual[i], (const char *)&expected[i], sizeof(float)) != 0) {
            fail_trial(name_shape(shape), "logit %zu of row %zu is %a, not %a", i % VOCABULARY,
                       i / VOCABULARY, actual[i], expected[i]);
            return;
        }
    }
}

// A device without graphs is given the same arrays again instead.
static void check_replay(const struct attention_shape *shape)
{
    enum {
        ROWS = 3
    };
    static const struct chunk prompts[] = {{0, 69, 69}, {2, 8, 8}};
    static const struct chunk steps[][ROWS] = {{{2, 1, 9}, {0, 1, 0}, {0, 1, 0}},
                                               {{0, 1, 70}, {1, 1, 1}, {2, 1, 9}},
                                               {{1, 1, 2}, {0, 1, 70}, {0, 1, 0}}};
    struct model model = make_model(*shape);
    run_chunks(&model, prompts, COUNT_OF(prompts));
    struct batch recorded = make_batch(&model.paging, steps[0], ROWS).device;
    recorded.blocks = poisoned_memory(model.paging.block_count * sizeof *recorded.blocks);
    struct graph *graph = NULL;
    if (rig.ops->graph_begin) {
        rig.ops->graph_begin(rig.device);
        run_step(&model, &recorded);
        assert_int_equal(rig.ops->graph_end(rig.device, &graph), KVF_OK);
    }
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct test_batch batch = make_batch(&model.paging, steps[i], ROWS);
        const struct drawn *before = download(model.drawn, ROWS * sizeof *before);
        struct batch_row rows[ROWS];
        memcpy(rows, batch.host.rows, sizeof rows);
        rows[0].token = -2;
        upload_to((void *)recorded.rows, rows, sizeof rows);
        upload_to((void *)recorded.sequences, batch.host.sequences,
                  ROWS * sizeof *recorded.sequences);
        upload_to((void *)recorded.blocks, batch.host.blocks,
                  batch.table_size * sizeof *recorded.blocks);
        if (graph) {
            rig.ops->graph_launch(rig.device, graph);
        } else {
            run_step(&model, &recorded);
        }
        const float *replayed = download_logits(&model, ROWS);
        rows[0].token = (int32_t)before[1].token;
        batch.device.rows = upload(rows, sizeof rows);
        run_step(&model, &batch.device);
        expect_same_bits(shape, replayed, download_logits(&model, ROWS), ROWS);
    }
}

static void a_recorded_step_serves_other_sequences_and_the_draws_before(void **state)
{
    static const struct attention_shape shapes[] = {
        {4, 2, 24, 16, .is_fp8 = false},      {4, 2, 24, 16, .is_fp8 = true},
        {4, 2, 64, 16, .is_fp8 = true},       {4, 1, 128, 16, .window_tokens = 20, .is_fp8 = true},
        {2, 1, 256, 16, .window_tokens = 20}, {4, 1, 40, 16, .latent_dim = 32},
        {2, 1, 576, 16, .latent_dim = 512},   {2, 1, 576, 64, .latent_dim = 512, .is_fp8 = true},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        while (next_sampled_device(params_for(&shapes[i]))) {
            check_replay(&shapes[i]);
        }
    }
}

struct schedule {
    uint32_t thread_count;
    uint32_t block_tokens;
    uint32_t chunk_rows[4]; // used in turn
    bool has_company;       // of other sequences, and of padding
};

// The logits of every token of sequence 0.
static void run_schedule(const struct schedule *schedule, struct attention_shape shape,
                         float *logits)
{
    reopen_device(schedule->thread_count);
    shape.block_tokens = schedule->block_tokens;
    struct model model = make_model(shape);
    for (uint32_t step = 0, done = 0; done < token_counts[0]; step++) {
        uint32_t wanted = schedule->chunk_rows[step % COUNT_OF(schedule->chunk_rows)];
        uint32_t rows = MIN(wanted, token_counts[0] - done);
        struct chunk chunks[] = {
            {1, 1, step + 1}, {0, 1, 0}, {2, 1 + step % 9, 1 + step % 9}, {0, rows, done + rows}};
        uint32_t first = schedule->has_company ? 0 : COUNT_OF(chunks) - 1;
        size_t rows_before = schedule->has_company ? 2 + chunks[2].row_count : 0;
        const float *all = run_chunks(&model, chunks + first, COUNT_OF(chunks) - first);
        memcpy(logits + done * VOCABULARY, all + rows_before * VOCABULARY,
               rows * VOCABULARY * sizeof *logits);
        done += rows;
    }
}

static void on_the_cpu_a_row_has_the_same_bits_however_it_is_scheduled(void **state)
{
    static const struct schedule whole = {1, 16, {MOST_ROWS}, false};
    static const struct schedule others[] = {
        {4, 1, {191, 1, 1, 1}, false},
        {3, 256, {1, 7, 2, 50}, true},
        {2, 4, {5, 61, 4, 13}, false},
    };
    static const struct attention_shape shapes[] = {
        {4, 2, 24, .is_fp8 = false},  {4, 2, 24, .window_tokens = 100},
        {4, 2, 24, .is_fp8 = true},   {2, 1, 64, .window_tokens = 70, .is_fp8 = true},
        {3, 1, 40, .latent_dim = 32}, {2, 1, 72, .latent_dim = 64, .is_fp8 = true},
    };
    static float expected[MOST_ROWS * VOCABULARY];
    static float actual[MOST_ROWS * VOCABULARY];
    if (gpu) {
        skip();
    }
    for (const struct attention_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        while (next_sampled_device(params_for(shape))) {
            run_schedule(&whole, *shape, expected);
            for (size_t i = 0; i < COUNT_OF(others); i++) {
                run_schedule(&others[i], *shape, actual);
                expect_same_bits(shape, actual, expected, token_counts[0]);
            }
        }
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(a_recorded_step_serves_other_sequences_and_the_draws_before),
        TRIAL_TEST(on_the_cpu_a_row_has_the_same_bits_however_it_is_scheduled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
