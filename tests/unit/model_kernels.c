// Weights, linear layers and the operations on single rows, against the plain reference.
#include <math.h>
#include <stdio.h>

#include "tests/support/model_reference.h"
#include "tests/support/model_rig.h"

static const struct device_params defaults;

static void check_linear(struct test_weight weight, const struct test_weight *bias, uint32_t rows)
{
    size_t depth = weight.column_count;
    size_t width = weight.row_count;
    struct values in = random_activations(rows * depth, 1);
    struct values out = blank_activations(rows * width);
    rig.ops->linear(rig.device, in.memory, weight.weight, bias ? bias->weight : NULL, rows,
                    out.memory);
    double *expected = host_memory(out.count * sizeof *expected);
    for (size_t i = 0; i < out.count; i++) {
        expected[i] = reference_dot(in.uploaded + i / width * depth,
                                    weight.values + i % width * depth, depth);
        expected[i] += bias ? bias->values[i % width] : 0;
    }
    char what[64];
    snprintf(what, sizeof what, "%u rows by %zu by %zu", rows, depth, width);
    assert_values(what, out, expected, width);
}

static void linear_layers_of_every_shape_match_the_reference(void **state)
{
    static const uint32_t shapes[][3] = {// rows, depth, width
                                         {1, 8, 8},     {1, 576, 200},   {1, 4096, 24},
                                         {2, 648, 40},  {5, 1536, 56},   {16, 1288, 32},
                                         {33, 24, 136}, {101, 1400, 16}, {300, 72, 40}};
    while (next_device(defaults)) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            struct test_weight weight = make_matrix(shapes[i][2], shapes[i][1]);
            struct test_weight bias = make_vector(shapes[i][2], 0);
            check_linear(weight, i % 2 ? &bias : NULL, shapes[i][0]);
        }
        struct test_weight weight = make_matrix(24, 88);
        struct test_weight bias = make_vector(24, 0);
        for (uint32_t rows = 1; rows <= 20; rows++) {
            check_linear(weight, NULL, rows);
            check_linear(weight, &bias, rows);
        }
    }
}

static void weights_may_be_stacked_strided_seeded_and_of_any_dtype(void **state)
{
    while (next_device(defaults)) {
        enum dtype dtype = rig.params.dtype;
        const struct weight_part matrices[][MAX_WEIGHT_PARTS] = {
            {{NULL, DTYPE_FLOAT32, 19, 72, 72, .spread = 0.3F},
             {NULL, DTYPE_BFLOAT16, 3, 72, 75, .spread = 0.3F},
             {NULL, DTYPE_FLOAT16, 26, 72, 200, .spread = 0.3F}},
            {{NULL, dtype, 8, 72, .mean = 0.125F, .spread = 0.25F},
             {NULL, dtype, 16, 72, 144, .spread = 0.3F},
             {NULL, dtype, 24, 72, .spread = 0.5F}}};
        const struct weight_part biases[] = {{NULL, DTYPE_FLOAT16, 21, 1, 3, .spread = 1},
                                             {NULL, dtype, 8, 1, .mean = 1, .spread = 1},
                                             {NULL, DTYPE_FLOAT32, 19, 1, 1, .spread = 1}};
        struct test_weight bias = make_weight(biases, COUNT_OF(biases));
        for (size_t i = 0; i < COUNT_OF(matrices); i++) {
            struct test_weight weight = make_weight(matrices[i], MAX_WEIGHT_PARTS);
            check_linear(weight, &bias, 1);
            check_linear(weight, &bias, 17);
        }
        check_linear(make_weight(&(struct weight_part){NULL, dtype, 136, 512, .spread = 0.125F}, 1),
                     NULL, 1);
    }
}

static void logits_come_from_the_chosen_rows_for_any_vocabulary(void **state)
{
    enum {
        DEPTH = 72,
        VOCABULARY = 1003
    };
    static const uint32_t rows[] = {8, 0, 3, 3, 19, 7, 1, 2, 11, 12, 13, 5, 4};
    while (next_device((struct device_params){.vocabulary_size = VOCABULARY})) {
        struct test_weight weight = make_matrix(VOCABULARY, DEPTH);
        struct values in = random_activations(20 * DEPTH, 1);
        for (uint32_t count = 1; count <= COUNT_OF(rows); count += 4) {
            struct values logits = poisoned_values(DTYPE_FLOAT32, count * VOCABULARY);
            rig.ops->logits(rig.device, in.memory, upload(rows, sizeof rows), count, weight.weight,
                            logits.memory);
            double *expected = host_memory(logits.count * sizeof *expected);
            for (size_t i = 0; i < logits.count; i++) {
                expected[i] = reference_dot(in.uploaded + rows[i / VOCABULARY] * DEPTH,
                                            weight.values + i % VOCABULARY * DEPTH, DEPTH);
            }
            assert_values("logits", logits, expected, VOCABULARY);
        }
    }
}

static const struct up_sizes {
    uint32_t row_count;
    uint32_t head_count;
    uint32_t plain_dim;
    uint32_t rope_dim;
    uint32_t latent_dim;
    uint32_t value_dim;
} up_cases[] = {{1, 1, 8, 8, 8, 8},
                {2, 3, 128, 64, 512, 128},
                {101, 4, 24, 8, 72, 40},
                {5, 2, 256, 16, 32, 16}};

static struct test_weight make_up(struct up_sizes sizes, struct up_projection *up)
{
    struct test_weight weight =
        make_matrix(sizes.head_count * (sizes.plain_dim + sizes.value_dim), sizes.latent_dim);
    *up = (struct up_projection){weight.weight, sizes.head_count, sizes.plain_dim, sizes.rope_dim};
    return weight;
}

static const float *head_rows(struct up_sizes sizes, struct test_weight weight, size_t head)
{
    return weight.values +
           head % sizes.head_count * (sizes.plain_dim + sizes.value_dim) * sizes.latent_dim;
}

static void check_absorbing(struct up_sizes sizes)
{
    struct up_projection up;
    struct test_weight weight = make_up(sizes, &up);
    size_t head_count = sizes.row_count * sizes.head_count;
    size_t query_dim = sizes.plain_dim + sizes.rope_dim;
    size_t key_dim = sizes.latent_dim + sizes.rope_dim;
    struct values queries = random_activations(head_count * query_dim, 1);
    struct values absorbed = blank_activations(head_count * key_dim);
    rig.ops->absorb_queries(rig.device, up, queries.memory, sizes.row_count, absorbed.memory);
    const float *actual = download_values(absorbed);
    for (size_t head = 0; head < head_count; head++, actual += key_dim) {
        const float *keys = head_rows(sizes, weight, head);
        double expected[MAX_LATENT_DIM] = {0};
        for (size_t i = 0; i < sizes.plain_dim; i++, keys += sizes.latent_dim) {
            for (size_t column = 0; column < sizes.latent_dim; column++) {
                expected[column] += (double)queries.uploaded[head * query_dim + i] * keys[column];
            }
        }
        assert_close("absorbed", absorbed.dtype, actual, expected, sizes.latent_dim);
        for (size_t i = sizes.latent_dim; i < key_dim; i++) {
            assert_true(isnan(actual[i]));
        }
    }
}

static void absorbing_fills_the_front_of_each_head(void **state)
{
    while (next_device(defaults)) {
        for (size_t i = 0; i < COUNT_OF(up_cases); i++) {
            check_absorbing(up_cases[i]);
        }
    }
}

static void check_expanding(struct up_sizes sizes)
{
    struct up_projection up;
    struct test_weight weight = make_up(sizes, &up);
    size_t head_count = sizes.row_count * sizes.head_count;
    struct values latents = random_activations(head_count * sizes.latent_dim, 1);
    struct values out = blank_activations(head_count * sizes.value_dim);
    rig.ops->expand_values(rig.device, up, latents.memory, sizes.row_count, out.memory);
    double *expected = host_memory(out.count * sizeof *expected);
    for (size_t i = 0; i < out.count; i++) {
        size_t head = i / sizes.value_dim;
        size_t row = sizes.plain_dim + i % sizes.value_dim;
        expected[i] = reference_dot(latents.uploaded + head * sizes.latent_dim,
                                    head_rows(sizes, weight, head) + row * sizes.latent_dim,
                                    sizes.latent_dim);
    }
    assert_values("values", out, expected, sizes.value_dim);
}

static void each_head_expands_with_its_own_rows(void **state)
{
    while (next_device(defaults)) {
        for (size_t i = 0; i < COUNT_OF(up_cases); i++) {
            check_expanding(up_cases[i]);
        }
    }
}

static void embeddings_may_be_scaled(void **state)
{
    enum {
        WIDTH = 2056
    };
    static const struct batch_row rows[] = {{.token = 4}, {.token = 0}, {.token = 2}};
    while (next_device((struct device_params){.embedding_scale = 45.25F})) {
        struct test_weight table = make_matrix(5, WIDTH);
        struct batch batch = {.rows = upload(rows, sizeof rows), .row_count = COUNT_OF(rows)};
        struct values out = blank_activations(COUNT_OF(rows) * WIDTH);
        rig.ops->embed(rig.device, &batch, table.weight, NULL, out.memory);
        double *expected = host_memory(out.count * sizeof *expected);
        for (size_t i = 0; i < out.count; i++) {
            expected[i] = 45.25 * table.values[(size_t)rows[i / WIDTH].token * WIDTH + i % WIDTH];
        }
        assert_values("embeddings", out, expected, WIDTH);
    }
}

static void embeddings_are_exact_and_may_follow_the_draws_before(void **state)
{
    enum {
        WIDTH = 88
    };
    static const struct batch_row rows[] = {{.token = 0},  {.token = 100}, {.token = -1},
                                            {.token = 60}, {.token = -3},  {.token = 59}};
    static const struct drawn previous[] = {{.token = 77}, {.token = 1}, {.token = 42}};
    static const size_t tokens[] = {0, 100, 77, 60, 42, 59};
    while (next_device(defaults)) {
        // Values this small are subnormal in float16.
        const struct weight_part parts[] = {
            {NULL, rig.params.dtype, 60, WIDTH, 91, .spread = 1e-4F},
            {NULL, DTYPE_FLOAT16, 41, WIDTH, WIDTH, .spread = 9}};
        struct test_weight table = make_weight(parts, COUNT_OF(parts));
        struct batch batch = {.rows = upload(rows, sizeof rows), .row_count = COUNT_OF(rows)};
        struct values out = blank_activations(COUNT_OF(rows) * WIDTH);
        rig.ops->embed(rig.device, &batch, table.weight, upload(previous, sizeof previous),
                       out.memory);
        const float *actual = download_values(out);
        for (size_t i = 0; i < COUNT_OF(rows); i++) {
            assert_memory_equal(actual + i * WIDTH, table.values + tokens[i] * WIDTH,
                                WIDTH * sizeof *actual);
        }
    }
}

static void angles_stay_precise_at_late_positions(void **state)
{
    enum {
        COUNT = 36
    };
    static const struct batch_row rows[] = {
        {.position = 0}, {.position = 1}, {.position = 4097}, {.position = 1000003}};
    const float scale = 1.25F;
    float frequencies[COUNT];
    double expected[COUNT_OF(rows)][2][COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        frequencies[i] = powf(500000, -(float)i / COUNT);
        for (size_t row = 0; row < COUNT_OF(rows); row++) {
            double angle = (float)rows[row].position * frequencies[i];
            expected[row][0][i] = scale * cos(angle);
            expected[row][1][i] = scale * sin(angle);
        }
    }
    while (next_device(defaults)) {
        struct batch batch = {.rows = upload(rows, sizeof rows), .row_count = COUNT_OF(rows)};
        struct values angles = poisoned_values(DTYPE_FLOAT32, COUNT_OF(rows) * 2 * COUNT);
        rig.ops->rope_angles(rig.device, &batch, upload(frequencies, sizeof frequencies), COUNT,
                             scale, angles.memory);
        assert_values("angles", angles, (const double *)expected, 2 * COUNT);
    }
}

static void check_norm(uint32_t rows, uint32_t width, float spread, bool adds)
{
    const float epsilon = 1e-5F;
    struct test_weight weight = make_vector(width, 1);
    struct values residual = random_activations(rows * width, spread);
    struct values addend = random_activations(rows * width, spread);
    struct values out = blank_activations(rows * width);
    rig.ops->add_norm(rig.device, residual.memory, adds ? addend.memory : NULL, weight.weight,
                      epsilon, rows, out.memory);
    double *expected = host_memory(out.count * sizeof *expected);
    for (size_t i = 0; i < out.count; i++) {
        expected[i] = (double)residual.uploaded[i] + (adds ? addend.uploaded[i] : 0);
    }
    assert_values("residual", residual, expected, width);
    for (size_t row = 0; row < rows; row++) {
        reference_norm(expected + row * width, weight.values, width, epsilon);
    }
    assert_values("norm", out, expected, width);
}

static void norms_match_the_reference(void **state)
{
    while (next_device((struct device_params){.max_width = 16384})) {
        check_norm(1, 8, 1, true);
        check_norm(3, 584, 0.003F, false); // where epsilon counts
        check_norm(40, 576, 1000, true);   // whose squares are beyond float16
        check_norm(2, 16384, 1, true);
    }
}

static void norms_may_have_an_offset_and_work_in_place(void **state)
{
    enum {
        ROWS = 3,
        WIDTH = 8200
    };
    const float epsilon = 1e-6F;
    while (next_device((struct device_params){.max_width = WIDTH, .norm_offset = 1})) {
        struct test_weight weight = make_norm(WIDTH, 1);
        struct values rows = random_activations(ROWS * WIDTH, 3);
        rig.ops->add_norm(rig.device, rows.memory, NULL, weight.weight, epsilon, ROWS, rows.memory);
        double *expected = host_memory(rows.count * sizeof *expected);
        for (size_t i = 0; i < rows.count; i++) {
            expected[i] = rows.uploaded[i];
        }
        for (size_t row = 0; row < ROWS; row++) {
            reference_norm(expected + row * WIDTH, weight.values, WIDTH, epsilon);
        }
        assert_values("norm", rows, expected, WIDTH);
    }
}

static double activation(double x)
{
    if (rig.params.has_gelu) {
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }
    return x / (1 + exp(-x));
}

static void check_gate(uint32_t rows, uint32_t width, float spread)
{
    struct values in = random_activations(rows * 2 * width, spread);
    struct values out = blank_activations(rows * width);
    rig.ops->gate(rig.device, in.memory, width, rows, out.memory);
    double *expected = host_memory(out.count * sizeof *expected);
    for (size_t i = 0; i < out.count; i++) {
        const float *pair = in.uploaded + i / width * 2 * width + i % width;
        expected[i] = activation(pair[0]) * pair[width];
    }
    assert_values("gate", out, expected, width);
}

static void silu_and_gelu_gates_match_the_reference(void **state)
{
    for (int has_gelu = 0; has_gelu <= 1; has_gelu++) {
        while (next_device((struct device_params){.has_gelu = has_gelu})) {
            check_gate(1, 8, 1);
            check_gate(13, 1544, 6);
            check_gate(2, 200, 200); // whose exponentials are beyond float32
        }
    }
}

static void memory_that_is_not_there_is_refused(void **state)
{
    while (next_kind(defaults)) {
        void *memory = NULL;
        assert_true(rig.facts.free_bytes > 0 && rig.facts.free_bytes < 1024 * TIB);
        assert_int_equal(rig.ops->allocate(rig.device, 1024 * TIB, &memory), KVF_NO_MEMORY);
        check_gate(1, 8, 1);
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(linear_layers_of_every_shape_match_the_reference),
        MODEL_TEST(weights_may_be_stacked_strided_seeded_and_of_any_dtype),
        MODEL_TEST(logits_come_from_the_chosen_rows_for_any_vocabulary),
        MODEL_TEST(absorbing_fills_the_front_of_each_head),
        MODEL_TEST(each_head_expands_with_its_own_rows),
        MODEL_TEST(embeddings_are_exact_and_may_follow_the_draws_before),
        MODEL_TEST(embeddings_may_be_scaled),
        MODEL_TEST(angles_stay_precise_at_late_positions),
        MODEL_TEST(norms_match_the_reference),
        MODEL_TEST(norms_may_have_an_offset_and_work_in_place),
        MODEL_TEST(silu_and_gelu_gates_match_the_reference),
        MODEL_TEST(memory_that_is_not_there_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
