// Latent entries, plain and in fp8: how `latent_write` stores them, and attention to them.
#include <math.h>
#include <stdio.h>

#include "tests/support/model_attention.h"
#include "tests/support/model_entries.h"
#include "tests/support/model_reference.h"

#define EPSILON 1e-6F

#define DEEPSEEK(heads, block) LATENT(heads, 512, 64, block)

struct writing {
    struct scene scene;
    uint32_t plain_dim;
    uint32_t rope_dim;
    struct values latents;
    struct values queries;
    struct values absorbed;
    struct values angles;
    struct test_weight norm;
};

static struct writing make_writing(const struct trial *trial, uint32_t plain_dim)
{
    const struct attention_shape *shape = &trial->shape;
    struct writing writing = {make_scene(trial), plain_dim,
                              .rope_dim = shape->head_dim - shape->latent_dim};
    size_t rows = writing.scene.batch.host.row_count;
    writing.latents = random_activations(rows * shape->head_dim, 4);
    writing.queries =
        random_activations(rows * shape->head_count * (plain_dim + writing.rope_dim), 4);
    writing.absorbed = random_activations(rows * query_row_width(shape), 1);
    writing.angles = random_angles(&writing.scene, writing.rope_dim);
    writing.norm = make_norm(shape->latent_dim, 2);
    return writing;
}

static void run_writing(const struct writing *writing)
{
    const struct scene *scene = &writing->scene;
    struct latent_rows rows = {writing->latents.memory, writing->queries.memory,
                               writing->absorbed.memory, writing->plain_dim};
    rig.ops->latent_write(rig.device, &scene->batch.device, &scene->paging.shape,
                          writing->angles.memory, writing->norm.weight, EPSILON, rows,
                          scene->paging.pages.memory);
}

static void check_queries(const struct writing *writing, const float *absorbed, size_t row)
{
    const struct attention_shape *shape = &writing->scene.paging.shape;
    size_t rope_dim = writing->rope_dim;
    for (size_t head = 0; head < shape->head_count; head++) {
        char name[256];
        snprintf(name, sizeof name, "%s, row %zu, query %zu", writing->scene.name, row, head);
        size_t number = row * shape->head_count + head;
        const float *query = writing->queries.uploaded + number * (writing->plain_dim + rope_dim);
        double expected[MAX_LATENT_ROPE_DIM];
        for (size_t i = 0; i < rope_dim; i++) {
            expected[i] = query[writing->plain_dim + i];
        }
        reference_rotate_neighbours(expected, writing->angles.uploaded + row * rope_dim, rope_dim);
        size_t start = number * shape->head_dim;
        assert_close(name, writing->absorbed.dtype, absorbed + start + shape->latent_dim, expected,
                     rope_dim);
        for (size_t i = 0; i < shape->latent_dim; i++) {
            if (absorbed[start + i] != writing->absorbed.uploaded[start + i]) {
                fail_trial(name, "column %zu is before the RoPE part, and has changed", i);
                break;
            }
        }
    }
}

static struct expected_entry expect_entry(const struct writing *writing, size_t row)
{
    const struct attention_shape *shape = &writing->scene.paging.shape;
    struct expected_entry expected = {0};
    for (size_t i = 0; i < shape->head_dim; i++) {
        expected.values[i] = writing->latents.uploaded[row * shape->head_dim + i];
    }
    reference_norm(expected.values, writing->norm.values, shape->latent_dim, EPSILON);
    reference_rotate_neighbours(expected.values + shape->latent_dim,
                                writing->angles.uploaded + row * writing->rope_dim,
                                writing->rope_dim);
    return expected;
}

static void check_writing(const struct writing *writing)
{
    const struct scene *scene = &writing->scene;
    run_writing(writing);
    const float *absorbed = download_values(writing->absorbed);
    uint8_t *pages = download_stored(scene->paging.pages);
    for (uint32_t i = 0; i < scene->batch.host.sequence_count; i++) {
        const struct batch_sequence *sequence = &scene->batch.host.sequences[i];
        size_t end =
            sequence->token_count == PADDING ? 0 : sequence->first_row + sequence->row_count;
        for (size_t row = sequence->first_row; row < end; row++) {
            struct expected_entry expected = expect_entry(writing, row);
            take_entry(scene, pages, i, row, 0, &expected);
            check_queries(writing, absorbed, row);
        }
    }
    expect_only_poison(scene, pages);
}

static void check_writing_trials(float norm_offset)
{
    static const struct trial trials[] = {
        {DEEPSEEK(16, 16), {{1, 17}, {1, PADDING}, {5, 18}}},
        {DEEPSEEK(128, 64), {{1, 65}}},
        {LATENT(3, 32, 8, 1), {{1, PADDING}, {1, 4}, {6, 9}}},
        {LATENT(1, 136, 16, 2), {{3, 8}}},
        {LATENT(2, 328, 24, 256), {{3, 258}}},
    };
    for (uint32_t i = 0; i < 2 * COUNT_OF(trials); i++) {
        struct trial trial = trials[i / 2];
        trial.shape.is_fp8 = i % 2;
        struct device_params params = trial_params(&trial);
        params.norm_offset = norm_offset;
        while (next_sampled_device(params)) {
            struct writing writing = make_writing(&trial, trial.shape.latent_dim == 512 ? 128 : 24);
            check_writing(&writing);
        }
    }
}

static void latents_are_normed_and_rotated_into_their_slots_and_no_others(void **state)
{
    check_writing_trials(0);
}

static void the_latent_norm_takes_the_offset(void **state)
{
    check_writing_trials(1);
}

// Its groups are of zeros, and of three sizes far apart. The offsets here are the format's own
// figures, not the header's.
static void the_fp8_entry_of_deepseek_has_656_bytes(void **state)
{
    static const float sizes[] = {0, 0x1p-12F, 3, 0x1p-5F};
    struct trial trial = {DEEPSEEK(2, 16), {{2, 2}}};
    trial.shape.is_fp8 = true;
    while (next_device(trial_params(&trial))) {
        assert_int_equal(tile_bytes(&trial.shape, rig.params.dtype), 16 * 656);
        struct writing writing = make_writing(&trial, 128);
        float latents[2 * 576];
        for (size_t i = 0; i < COUNT_OF(latents); i++) {
            latents[i] = random_value(3, i) * (i % 576 < 512 ? sizes[i % 576 / 128] : 1);
        }
        writing.latents = upload_values(rig.facts.activation_dtype, latents, COUNT_OF(latents));
        check_writing(&writing);
        const uint8_t *entry = download_stored(writing.scene.paging.pages) +
                               writing.scene.batch.host.rows[1].slot * 656;
        const struct expected_entry expected = expect_entry(&writing, 1);
        for (size_t i = 0; i < 512; i++) {
            double scale = dtype_read(DTYPE_FLOAT32, entry + 512, i / 128);
            double error = reference_fp8_value(entry[i]) * scale - expected.values[i];
            assert_true(fabs(error) <= fabs(expected.values[i]) / 14 + scale / 16);
        }
        enum dtype dtype = rig.params.dtype == DTYPE_FLOAT16 ? DTYPE_FLOAT16 : DTYPE_BFLOAT16;
        float rope[64];
        for (size_t i = 0; i < COUNT_OF(rope); i++) {
            rope[i] = dtype_read(dtype, entry + 528, i);
        }
        assert_close("the RoPE part", dtype, rope, expected.values + 512, COUNT_OF(rope));
    }
}

static void every_fp8_code_is_read_right(void **state)
{
    static const struct trial trials[] = {{DEEPSEEK(16, 16)}, {LATENT(2, 136, 8, 16)}};
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        struct attention_shape shape = trials[i].shape;
        shape.is_fp8 = true;
        check_every_fp8_code(shape, 1);
        check_every_fp8_code(shape, 3);
    }
}

static void decode_matches_for_every_head_count(void **state)
{
    static const uint32_t head_counts[] = {1, 2, 8, 16, 24, 32, 128};
    for (size_t i = 0; i < COUNT_OF(head_counts); i++) {
        struct trial trial = {DEEPSEEK(head_counts[i], 16),
                              {{1, 1}, {1, 67}, {1, PADDING}, {1, 17}}};
        check_both_formats(&trial, 1);
    }
}

static void every_latent_size_and_block_size_matches(void **state)
{
    static const uint32_t sizes[][2] = {{32, 8},   {8, 8},    {64, 16},  {72, 8},  {128, 32},
                                        {136, 16}, {256, 64}, {328, 24}, {504, 56}};
    for (uint32_t i = 0; i < COUNT_OF(sizes); i++) {
        const struct trial trials[] = {
            {LATENT(3, sizes[i][0], sizes[i][1], 1U << i), {{1, 67}, {1, PADDING}, {5, 21}}},
            {DEEPSEEK(1, 1U << i), {{1, 66 + (1U << i)}, {2, 19}}},
        };
        check_both_formats(trials, COUNT_OF(trials));
    }
}

static void drafts_of_every_length_match(void **state)
{
    for (uint32_t rows = 2; rows <= 17; rows++) {
        struct trial small = {LATENT(4, 32, 8, 16), {{1, 9}, {rows, 60 + rows}, {19 - rows, 20}}};
        struct trial large = {DEEPSEEK(rows % 3 ? 16 : 128, 16),
                              {{1, 9}, {rows, 200 + rows}, {19 - rows, 20}}};
        check_both_formats(gpu ? &large : &small, 1);
    }
}

static void prefills_and_split_contexts_match(void **state)
{
    static const struct trial trials[] = {
        {DEEPSEEK(2, 16), {{1, 30}, {1, PADDING}, {9, 9}, {1, 17}, {3, 66}}},
        {DEEPSEEK(1, 32), {{70, 70}}},
        {DEEPSEEK(24, 16), {{5, 12}}},
        {DEEPSEEK(2, 64), {{1, 700}}},
        {LATENT(5, 32, 8, 16), {{131, 131}, {30, 200}}},
        {LATENT(4, 64, 16, 16), {{1, 2049}, {1, PADDING}, {1, 3}}},
    };
    check_both_formats(trials, COUNT_OF(trials));
}

static void on_a_gpu_large_batches_and_long_contexts_match(void **state)
{
    static const struct trial trials[] = {
        {DEEPSEEK(16, 16), {{1, 4096}}, .copies = 64},
        {DEEPSEEK(128, 64), {{1, 4096}}, .copies = 64},
        {DEEPSEEK(32, 16), {{1, 150}, {1, PADDING}, {1, 65}}, .copies = 100},
        {DEEPSEEK(16, 16), {{1, 30001}, {1, PADDING}, {1, 300}}},
        {DEEPSEEK(128, 16), {{1, 9001}}},
        {DEEPSEEK(24, 32), {{1, 5000}, {4, 3000}, {17, 2000}}},
        {DEEPSEEK(8, 16), {{1, 2500}, {300, 300}}},
        {DEEPSEEK(16, 16), {{520, 1300}, {130, 130}}},
        {DEEPSEEK(128, 16), {{1, 64}, {70, 333}}},
        {LATENT(4, 32, 8, 16), {{1, 9001}, {600, 1500}}},
    };
    if (!gpu) {
        skip();
    }
    check_both_formats(trials, COUNT_OF(trials));
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(latents_are_normed_and_rotated_into_their_slots_and_no_others),
        TRIAL_TEST(the_latent_norm_takes_the_offset),
        TRIAL_TEST(the_fp8_entry_of_deepseek_has_656_bytes),
        TRIAL_TEST(every_fp8_code_is_read_right),
        TRIAL_TEST(decode_matches_for_every_head_count),
        TRIAL_TEST(every_latent_size_and_block_size_matches),
        TRIAL_TEST(drafts_of_every_length_match),
        TRIAL_TEST(prefills_and_split_contexts_match),
        TRIAL_TEST(on_a_gpu_large_batches_and_long_contexts_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
