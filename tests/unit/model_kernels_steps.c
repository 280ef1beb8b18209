// All the operations in a model's order: replayed from a graph, and on the CPU cut up in every way.
#include <math.h>
#include <string.h>

#include "tests/support/model_batch.h"

enum {
    HIDDEN = 16,
    HEADS = 4,
    KV_HEADS = 2,
    HEAD_DIM = 24,
    QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM,
    INNER = 648, // more than the CPU sums in one slice
    VOCABULARY = 37,
    MOST_ROWS = 210,
    SEQUENCES = 3,
};

#define EPSILON 1e-5F

static const uint32_t token_counts[SEQUENCES] = {200, 70, 9};

static const struct device_params params = {.max_rows = MOST_ROWS,
                                            .max_draws = MOST_ROWS,
                                            .head_count = HEADS,
                                            .head_dim = HEAD_DIM,
                                            .vocabulary_size = VOCABULARY};

// One layer, which draws a token from every row.
struct model {
    struct paging paging;
    const struct weight *table, *norm, *head_norm, *qkv, *bias, *output, *gate_up, *down;
    const float *frequencies;
    const uint32_t *all_rows;
    const struct draw *draws;
    struct drawn *drawn;
    float *angles, *logits, *sampled_logits;
    void *residual, *hidden, *wide, *inner;
};

static void *make_rows(size_t width)
{
    return poisoned_memory(MOST_ROWS * width * sizeof(float));
}

static struct model make_model(uint32_t block_tokens, uint32_t window_tokens)
{
    float frequencies[HEAD_DIM / 2];
    uint32_t all_rows[MOST_ROWS];
    struct draw draws[MOST_ROWS];
    for (size_t i = 0; i < COUNT_OF(frequencies); i++) {
        frequencies[i] = powf(0.5F, (float)i);
    }
    for (uint32_t i = 0; i < MOST_ROWS; i++) {
        all_rows[i] = i;
        draws[i] = (struct draw){.top_p = 1};
    }
    struct attention_shape shape = {HEADS,        KV_HEADS,      HEAD_DIM,
                                    block_tokens, window_tokens, .scale = 0.3F};
    struct model model = {.paging = make_paging(shape, token_counts, SEQUENCES)};
    model.table = make_matrix(VOCABULARY, HIDDEN).weight;
    model.norm = make_vector(HIDDEN, 1).weight;
    model.head_norm = make_vector(HEAD_DIM, 1).weight;
    model.qkv = make_matrix(QKV_WIDTH, HIDDEN).weight;
    model.bias = make_vector(QKV_WIDTH, 0).weight;
    model.output = make_matrix(HIDDEN, HEADS * HEAD_DIM).weight;
    model.gate_up = make_matrix(2 * INNER, HIDDEN).weight;
    model.down = make_matrix(HIDDEN, INNER).weight;
    model.frequencies = upload(frequencies, sizeof frequencies);
    model.all_rows = upload(all_rows, sizeof all_rows);
    model.draws = upload(draws, sizeof draws);
    model.drawn = poisoned_memory(MOST_ROWS * sizeof *model.drawn);
    model.angles = make_rows(HEAD_DIM);
    model.logits = make_rows(VOCABULARY);
    model.sampled_logits = make_rows(VOCABULARY);
    model.residual = make_rows(HIDDEN);
    model.hidden = make_rows(HIDDEN);
    model.wide = make_rows(2 * INNER);
    model.inner = make_rows(INNER);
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
    ops->rope_angles(device, batch, model->frequencies, HEAD_DIM / 2, 1, model->angles);
    ops->add_norm(device, model->residual, NULL, model->norm, EPSILON, rows, model->hidden);
    ops->linear(device, model->hidden, model->qkv, model->bias, rows, model->wide);
    ops->rope_write(device, batch, shape, model->angles, model->head_norm, model->head_norm,
                    EPSILON, model->wide, pages);
    ops->attend(device, batch, shape, model->wide, pages, model->inner);
    ops->linear(device, model->inner, model->output, NULL, rows, model->hidden);
    ops->add_norm(device, model->residual, model->hidden, model->norm, EPSILON, rows, model->inner);
    ops->linear(device, model->inner, model->gate_up, NULL, rows, model->wide);
    ops->gate(device, model->wide, INNER, rows, model->inner);
    ops->linear(device, model->inner, model->down, NULL, rows, model->hidden);
    ops->logits(device, model->hidden, model->all_rows, rows, model->table, model->logits);
    ops->logits(device, model->hidden, model->all_rows, rows, model->table, model->sampled_logits);
    ops->sample(device, model->sampled_logits, model->draws, rows, NULL, model->drawn);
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

// A device without graphs is given the same arrays again instead.
static void a_recorded_step_serves_other_sequences_and_the_draws_before(void **state)
{
    enum {
        ROWS = 3
    };
    static const struct chunk prompts[] = {{0, 69, 69}, {2, 8, 8}};
    static const struct chunk steps[][ROWS] = {{{2, 1, 9}, {0, 1, 0}, {0, 1, 0}},
                                               {{0, 1, 70}, {1, 1, 1}, {2, 1, 9}},
                                               {{1, 1, 2}, {0, 1, 70}, {0, 1, 0}}};
    while (next_device(params)) {
        struct model model = make_model(16, 0);
        run_chunks(&model, prompts, COUNT_OF(prompts));
        struct batch recorded = make_batch(&model.paging, steps[0], ROWS).device;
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
            if (graph) {
                rig.ops->graph_launch(rig.device, graph);
            } else {
                run_step(&model, &recorded);
            }
            const float *replayed = download_logits(&model, ROWS);
            rows[0].token = (int32_t)before[1].token;
            batch.device.rows = upload(rows, sizeof rows);
            run_step(&model, &batch.device);
            assert_memory_equal(replayed, download_logits(&model, ROWS),
                                ROWS * VOCABULARY * sizeof *replayed);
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
static void run_schedule(const struct schedule *schedule, uint32_t window_tokens, float *logits)
{
    reopen_device(schedule->thread_count);
    struct model model = make_model(schedule->block_tokens, window_tokens);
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
    static float expected[MOST_ROWS * VOCABULARY];
    static float actual[MOST_ROWS * VOCABULARY];
    if (gpu) {
        skip();
    }
    while (next_device(params)) {
        uint32_t window_tokens = rig.params.dtype == DTYPE_FLOAT16 ? 100 : 0;
        run_schedule(&whole, window_tokens, expected);
        for (size_t i = 0; i < COUNT_OF(others); i++) {
            run_schedule(&others[i], window_tokens, actual);
            assert_memory_equal(actual, expected, sizeof actual);
        }
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(a_recorded_step_serves_other_sequences_and_the_draws_before),
        MODEL_TEST(on_the_cpu_a_row_has_the_same_bits_however_it_is_scheduled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
