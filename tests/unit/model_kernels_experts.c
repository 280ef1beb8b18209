// Routed experts against a plain reference in double precision.
#include <math.h>
#include <string.h>

#include "kernels/model/noise.h"
#include "tests/support/model_experts.h"

#define ROW_SPREAD 3

enum {
    MOST_SAMPLES = 24,
    // Experts of real size share a few matrices, which take seconds to make.
    SHARED_GATE_UPS = 3,
    SHARED_DOWNS = 5,
};

// Experts, chosen, groups, chosen groups, ranks to a group, scale, sigmoid, normalises.
static const struct routing V2_LITE = {64, 6, 1, 1, 1, 1, false, false};
static const struct routing V2 = {160, 6, 8, 3, 1, 16, false, false};
static const struct routing V3 = {256, 8, 8, 4, 2, 2.5F, true, true};
static const struct routing FEW = {6, 2, 3, 2, 2, 2.5F, true, true};

struct shape {
    struct routing routing;
    uint32_t width;
    uint32_t expert_width;
    uint32_t max_rows;
    const float *biases;
    bool has_blank_router; // which gives all experts one score
    bool shares_matrices;
};

// Batches are drawn from the samples, so that every row of a large one can be checked.
struct layer {
    struct shape shape;
    struct expert_layer weights;
    const struct experts *experts;
    uint32_t sample_count;
    float *samples[MOST_SAMPLES];
    double *results[MOST_SAMPLES];
};

static void draw_samples(struct layer *layer)
{
    uint32_t wanted = layer->shape.shares_matrices ? MOST_SAMPLES / 4 : MOST_SAMPLES;
    for (uint64_t seed = 1000; layer->sample_count < wanted; seed++) {
        assert_true(seed < 2000);
        float *row = host_memory(layer->shape.width * sizeof *row);
        for (size_t i = 0; i < layer->shape.width; i++) {
            row[i] = round_to(rig.facts.activation_dtype, ROW_SPREAD * random_value(seed, i));
        }
        layer->samples[layer->sample_count] = row;
        layer->results[layer->sample_count] = reference_experts(&layer->weights, row);
        layer->sample_count += layer->results[layer->sample_count] != NULL;
    }
}

static void set_params(struct shape shape)
{
    rig.params.routing = shape.routing;
    rig.params.width = shape.width;
    rig.params.expert_width = shape.expert_width;
    rig.params.max_rows = shape.max_rows;
}

// On a new device of the rig's present kind and dtype.
static struct layer make_layer(struct shape shape, uint32_t thread_count)
{
    set_params(shape);
    reopen_device(thread_count);
    uint32_t count = shape.routing.expert_count;
    struct weight_part blank = {NULL, rig.params.dtype, count, shape.width, .spread = 0};
    struct expert_layer made = {
        .router = shape.has_blank_router ? make_weight(&blank, 1) : make_matrix(count, shape.width),
        .biases = shape.biases,
        .gate_ups = host_memory(count * sizeof *made.gate_ups),
        .downs = host_memory(count * sizeof *made.downs),
    };
    const struct weight *gate_ups[MAX_EXPERTS];
    const struct weight *downs[MAX_EXPERTS];
    for (uint32_t i = 0; i < count; i++) {
        made.gate_ups[i] = shape.shares_matrices && i >= SHARED_GATE_UPS
                               ? made.gate_ups[i % SHARED_GATE_UPS]
                               : make_matrix(2 * shape.expert_width, shape.width);
        made.downs[i] = shape.shares_matrices && i >= SHARED_DOWNS
                            ? made.downs[i % SHARED_DOWNS]
                            : make_matrix(shape.width, shape.expert_width);
        gate_ups[i] = made.gate_ups[i].weight;
        downs[i] = made.downs[i].weight;
    }
    struct expert_weights weights = {made.router.weight, shape.biases, gate_ups, downs};
    struct layer layer = {.shape = shape, .weights = made};
    assert_int_equal(rig.ops->experts_create(rig.device, &weights, &layer.experts), KVF_OK);
    draw_samples(&layer);
    return layer;
}

static const float *random_biases(float mean)
{
    static float biases[MAX_EXPERTS];
    for (size_t i = 0; i < MAX_EXPERTS; i++) {
        biases[i] = mean + 0.1F * random_value(7, i);
    }
    return biases;
}

struct trial {
    uint32_t row_count;
    uint64_t seed;
    uint32_t spoilt_period; // every so many rows are NaN or infinite
    struct values in;
    struct values out;
};

static size_t sample_of(const struct layer *layer, const struct trial *trial, size_t row)
{
    return noise_bits(trial->seed, row) % layer->sample_count;
}

static bool is_spoilt(const struct trial *trial, size_t row)
{
    return trial->spoilt_period > 0 && row % trial->spoilt_period == 0;
}

static struct trial prepare(const struct layer *layer, struct trial trial)
{
    size_t width = layer->shape.width;
    float *rows = host_memory(trial.row_count * width * sizeof *rows);
    for (size_t row = 0; row < trial.row_count; row++) {
        memcpy(rows + row * width, layer->samples[sample_of(layer, &trial, row)],
               width * sizeof *rows);
        if (is_spoilt(&trial, row)) {
            rows[row * width + row % width] = row % 2 ? INFINITY : NAN;
        }
    }
    trial.in = upload_values(rig.facts.activation_dtype, rows, trial.row_count * width);
    trial.out = random_activations(trial.in.count, 0.25F);
    return trial;
}

static void run(const struct layer *layer, const struct trial *trial)
{
    rig.ops->add_experts(rig.device, layer->experts, trial->in.memory, trial->row_count,
                         trial->out.memory);
}

static void check_row(const struct layer *layer, const struct trial *trial, size_t row,
                      const float *actual)
{
    // A step of a 16-bit type for each of three roundings: inside an expert, after it, and the sum.
    static const double tolerances[] = {
        [DTYPE_FLOAT32] = 1e-5, [DTYPE_BFLOAT16] = 3 * 0x1p-7, [DTYPE_FLOAT16] = 3 * 0x1p-10};
    size_t width = layer->shape.width;
    const double *result = layer->results[sample_of(layer, trial, row)];
    const float *before = trial->out.uploaded + row * width;
    double squares = 0;
    for (size_t i = 0; i < width; i++) {
        squares += result[i] * result[i] + before[i] * before[i];
    }
    double typical = sqrt(squares / (double)width);
    for (size_t i = 0; i < width; i++) {
        double expected = before[i] + result[i];
        if (!(fabs(actual[i] - expected) <=
              tolerances[trial->out.dtype] * (fabs(expected) + typical))) {
            fail_msg("%s, %s, %u experts of %zu by %u: value %zu in row %zu of %u is %g, not %g",
                     rig.facts.name, dtype_name(rig.params.dtype),
                     layer->shape.routing.expert_count, width, layer->shape.expert_width, i, row,
                     trial->row_count, actual[i], expected);
        }
    }
}

static const float *check(const struct layer *layer, const struct trial *trial)
{
    const float *actual = download_values(trial->out);
    for (size_t row = 0; row < trial->row_count; row++) {
        if (!is_spoilt(trial, row)) {
            check_row(layer, trial, row, actual + row * layer->shape.width);
        }
    }
    return actual;
}

static const float *run_and_check(const struct layer *layer, struct trial trial)
{
    trial = prepare(layer, trial);
    run(layer, &trial);
    return check(layer, &trial);
}

// With one row, with as many as there is room for, and with some counts between.
static void check_shape(struct shape shape)
{
    struct layer layer = make_layer(shape, 2);
    for (uint32_t rows = shape.max_rows; rows > 1; rows /= 4) {
        run_and_check(&layer, (struct trial){.row_count = rows, .seed = rows});
    }
    run_and_check(&layer, (struct trial){.row_count = 1});
}

static const struct device_params float16 = {.dtype = DTYPE_FLOAT16};

static void every_kind_of_routing_matches_the_reference(void **state)
{
    const struct routing others[] = {
        {1, 1, 1, 1, 1, 1, false, false},
        {5, 5, 1, 1, 2, 0.5F, true, false},
        {35, 3, 35, 4, 1, 1, false, true},
        {MAX_EXPERTS, MAX_CHOSEN_EXPERTS, 2, 1, 2, 4, false, true},
    };
    while (next_kind(float16)) {
        check_shape((struct shape){V2_LITE, 24, 8, .max_rows = 40});
        check_shape((struct shape){V2, 24, 8, .max_rows = 40});
        check_shape((struct shape){V3, 24, 8, 40, .biases = random_biases(0)});
        for (size_t i = 0; i < COUNT_OF(others); i++) {
            check_shape((struct shape){others[i], 16, 8, .max_rows = 40});
        }
    }
}

static void a_group_that_is_out_stays_out_when_all_ranks_are_negative(void **state)
{
    while (next_kind(float16)) {
        check_shape((struct shape){FEW, 24, 8, 40, .biases = random_biases(-2)});
    }
}

// Here a few experts get all the rows, and the others none.
static void ties_go_to_the_lowest_index(void **state)
{
    static const struct routing routing = {12, 3, 4, 2, 2, 1, true, true};
    // The last group wins and the middle two tie. Then one expert wins and three tie.
    static const float biases[] = {0, 1, 0, 0, 1, 1, 1, 1, 0, 1, 0, 2};
    while (next_kind(float16)) {
        check_shape((struct shape){V2_LITE, 16, 8, 300, .has_blank_router = true});
        check_shape((struct shape){routing, 16, 8, 700, biases, .has_blank_router = true});
    }
}

static void every_dtype_works_at_awkward_sizes(void **state)
{
    while (next_device((struct device_params){0})) {
        check_shape((struct shape){FEW, 8, 8, .max_rows = 5});
        check_shape((struct shape){FEW, 72, 40, .max_rows = gpu ? 1501 : 101});
        if (gpu) {
            check_shape((struct shape){FEW, 712, 176, .max_rows = 601});
            check_shape((struct shape){FEW, 136, 840, .max_rows = 421});
        }
    }
}

static void rows_that_are_not_numbers_harm_no_others(void **state)
{
    const struct routing routings[] = {{16, 6, 1, 1, 1, 1, false, false}, FEW};
    while (next_kind(float16)) {
        for (size_t i = 0; i < COUNT_OF(routings); i++) {
            struct layer layer = make_layer((struct shape){routings[i], 24, 8, .max_rows = 400}, 2);
            run_and_check(&layer, (struct trial){400, .spoilt_period = 1});
            run_and_check(&layer, (struct trial){400, .spoilt_period = 3});
            run_and_check(&layer, (struct trial){7, .spoilt_period = 3});
        }
    }
}

// On a GPU that holds from run to run, and on the CPU for any batch and any count of threads.
static void a_row_gets_the_same_bits_every_time(void **state)
{
    enum {
        WIDTH = 136,
        ROWS = 250
    };
    static const struct shape shape = {
        {8, 4, 1, 1, 1, 1, false, false}, WIDTH, 24, .max_rows = ROWS};
    static float first[ROWS * WIDTH];
    while (next_kind(float16)) {
        struct layer layer = make_layer(shape, 1);
        memcpy(first, run_and_check(&layer, (struct trial){.row_count = ROWS}), sizeof first);
        for (uint32_t rows = ROWS; rows > 0; rows /= 12) {
            layer = make_layer(shape, 3);
            uint32_t count = gpu ? ROWS : rows;
            assert_memory_equal(run_and_check(&layer, (struct trial){.row_count = count}), first,
                                count * WIDTH * sizeof *first);
        }
    }
}

static void a_graph_serves_for_any_rows(void **state)
{
    if (!rig.ops->graph_begin) {
        skip();
    }
    while (next_device((struct device_params){0})) {
        struct layer layer = make_layer((struct shape){V2_LITE, 72, 40, .max_rows = 64}, 1);
        struct trial recorded = prepare(&layer, (struct trial){.row_count = 5});
        size_t size_bytes = recorded.in.count * dtype_bytes(recorded.in.dtype);
        struct graph *graph = NULL;
        rig.ops->graph_begin(rig.device);
        run(&layer, &recorded);
        assert_int_equal(rig.ops->graph_end(rig.device, &graph), KVF_OK);
        for (uint64_t seed = 1; seed <= 4; seed++) {
            struct trial trial = prepare(&layer, (struct trial){recorded.row_count, .seed = seed});
            upload_to(recorded.in.memory, download(trial.in.memory, size_bytes), size_bytes);
            upload_to(recorded.out.memory, download(trial.out.memory, size_bytes), size_bytes);
            rig.ops->graph_launch(rig.device, graph);
            trial.out.memory = recorded.out.memory;
            check(&layer, &trial);
        }
    }
}

static void layers_of_real_size_match_the_reference(void **state)
{
    if (!gpu) {
        skip();
    }
    while (next_kind((struct device_params){.dtype = DTYPE_BFLOAT16})) {
        check_shape((struct shape){V2_LITE, 2048, 1408, 8192, .shares_matrices = true});
    }
    while (next_kind(float16)) { // one rank of eight
        check_shape((struct shape){V3, 7168, 256, 2500, random_biases(0), .shares_matrices = true});
    }
}

static void assert_refused(struct shape shape, const char *words)
{
    struct device *device = NULL;
    set_params(shape);
    assert_int_equal(rig.ops->open(&rig.params, &device), KVF_UNSUPPORTED);
    check_text(rig.ops->last_error(), words, __FILE__, __LINE__);
}

static void what_cannot_be_routed_is_refused(void **state)
{
    static const struct {
        struct routing routing;
        const char *words;
    } flawed[] = {
        {{MAX_EXPERTS + 1, 2, 1, 1, 1, .scale = 1}, "more than 512"},
        {{64, MAX_CHOSEN_EXPERTS + 1, 1, 1, 1, .scale = 1}, "from 1 to 16"},
        {{8, 2, 3, 1, 1, .scale = 1}, "equal size"},
        {{8, 2, 2, 3, 1, .scale = 1}, "more groups"},
        {{8, 3, 4, 1, 1, .scale = 1}, "more experts"},
        {{8, 2, 8, 4, 2, .scale = 1}, "best 1 or 2"},
    };
    while (next_kind(float16)) {
        const struct experts *experts = NULL;
        struct expert_weights weights = {.router = make_matrix(6, 16).weight};
        assert_int_equal(rig.ops->experts_create(rig.device, &weights, &experts), KVF_INVALID);
        check_text(rig.ops->last_error(), "without experts", __FILE__, __LINE__);

        struct layer layer = make_layer((struct shape){FEW, 16, 8, .max_rows = 1}, 1);
        const struct weight *square[] = {layer.weights.gate_ups[0].weight};
        weights = (struct expert_weights){layer.weights.router.weight, NULL, square, square};
        assert_int_equal(rig.ops->experts_create(rig.device, &weights, &experts), KVF_INVALID);
        check_text(rig.ops->last_error(), "down is 16 x 16, not 16 x 8", __FILE__, __LINE__);

        assert_refused((struct shape){FEW, 16, 12, .max_rows = 1}, "multiples of 8");
        for (size_t i = 0; i < COUNT_OF(flawed); i++) {
            assert_refused((struct shape){flawed[i].routing, 16, 8, .max_rows = 1},
                           flawed[i].words);
        }
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(every_kind_of_routing_matches_the_reference),
        MODEL_TEST(a_group_that_is_out_stays_out_when_all_ranks_are_negative),
        MODEL_TEST(ties_go_to_the_lowest_index),
        MODEL_TEST(every_dtype_works_at_awkward_sizes),
        MODEL_TEST(rows_that_are_not_numbers_harm_no_others),
        MODEL_TEST(a_row_gets_the_same_bits_every_time),
        MODEL_TEST(a_graph_serves_for_any_rows),
        MODEL_TEST(layers_of_real_size_match_the_reference),
        MODEL_TEST(what_cannot_be_routed_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
