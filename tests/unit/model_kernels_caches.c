// Plain entries as `rope_write` stores them.
#include <stdio.h>
#include <string.h>

#include "tests/support/model_entries.h"
#include "tests/support/model_reference.h"

#define EPSILON 1e-6F

struct writing {
    struct scene scene;
    struct values qkv;
    struct values angles;
    struct test_weight query_norm;
    struct test_weight key_norm;
};

// `head` counts the queries, keys and values of the row.
static void read_head(const struct writing *writing, size_t row, uint32_t head, double *values)
{
    const struct attention_shape *shape = &writing->scene.paging.shape;
    size_t dim = shape->head_dim;
    for (size_t i = 0; i < dim; i++) {
        values[i] = writing->qkv.uploaded[row * query_row_width(shape) + head * dim + i];
    }
    if (head >= shape->head_count + shape->kv_head_count) {
        return;
    }
    const float *gains =
        head < shape->head_count ? writing->query_norm.values : writing->key_norm.values;
    if (gains) {
        reference_norm(values, gains, dim, EPSILON);
    }
    reference_rotate(values, writing->angles.uploaded + row * dim, dim);
}

static void check_row(const struct writing *writing, const float *qkv, uint8_t *pages,
                      uint32_t sequence, size_t row)
{
    const struct attention_shape *shape = &writing->scene.paging.shape;
    uint32_t dim = shape->head_dim;
    struct expected_entry expected = {.first_exact = dim, .end_exact = 2 * dim};
    for (uint32_t head = 0; head < shape->head_count; head++) {
        char name[256];
        snprintf(name, sizeof name, "%s, row %zu, query %u", writing->scene.name, row, head);
        read_head(writing, row, head, expected.values);
        assert_close(name, writing->qkv.dtype, qkv + row * query_row_width(shape) + head * dim,
                     expected.values, dim);
    }
    for (uint32_t kv_head = 0; kv_head < shape->kv_head_count; kv_head++) {
        uint32_t key_head = shape->head_count + kv_head;
        read_head(writing, row, key_head, expected.values);
        read_head(writing, row, key_head + shape->kv_head_count, expected.values + dim);
        take_entry(&writing->scene, pages, sequence, row, kv_head, &expected);
    }
}

static void check_writing(const struct writing *writing)
{
    const struct scene *scene = &writing->scene;
    rig.ops->rope_write(rig.device, &scene->batch.device, &scene->paging.shape,
                        writing->angles.memory, writing->query_norm.weight,
                        writing->key_norm.weight, EPSILON, writing->qkv.memory,
                        scene->paging.pages.memory);
    const float *qkv = download_values(writing->qkv);
    uint8_t *pages = download_stored(scene->paging.pages);
    for (uint32_t i = 0; i < scene->batch.host.sequence_count; i++) {
        const struct batch_sequence *sequence = &scene->batch.host.sequences[i];
        for (uint32_t row = 0; sequence->token_count != PADDING && row < sequence->row_count;
             row++) {
            check_row(writing, qkv, pages, i, sequence->first_row + row);
        }
    }
    expect_only_poison(scene, pages);
}

static void check_random_writing(const struct trial *trial, bool has_norms)
{
    uint32_t dim = trial->shape.head_dim;
    struct writing writing = {.scene = make_scene(trial)};
    size_t row_count = writing.scene.batch.host.row_count;
    writing.qkv = random_activations(row_count * query_row_width(&trial->shape), 4);
    writing.angles = random_angles(&writing.scene, dim);
    if (has_norms) {
        writing.query_norm = make_norm(dim, 1);
        writing.key_norm = make_norm(dim, 2);
    }
    check_writing(&writing);
}

static void check_writing_trials(bool is_fp8, float norm_offset)
{
    static const struct trial trials[] = {
        {PLAIN(9, 3, 64, 16, 0), {{1, 17}, {1, PADDING}, {21, 30}}},
        {PLAIN(8, 2, 128, 4, 0), {{1, PADDING}, {1, 4}, {6, 9}}},
        {PLAIN(7, 1, 8, 256, 0), {{3, 258}}},
        {PLAIN(2, 2, 72, 1, 0), {{1, 3}, {4, 4}}},
        {PLAIN(3, 3, 24, 2, 0), {{5, 8}}},
        {PLAIN(1, 1, 256, 8, 0), {{2, 9}}},
    };
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        struct trial trial = trials[i];
        trial.shape.is_fp8 = is_fp8;
        struct device_params params = trial_params(&trial);
        params.norm_offset = norm_offset;
        while (next_device(params)) {
            check_random_writing(&trial, false);
            check_random_writing(&trial, true);
        }
    }
}

static void keys_and_values_are_rotated_into_their_slots_and_no_others(void **state)
{
    check_writing_trials(false, 0);
}

static void fp8_entries_have_the_codes_and_scales_of_the_format(void **state)
{
    check_writing_trials(true, 0);
}

static void the_norms_of_queries_and_keys_take_the_offset(void **state)
{
    check_writing_trials(false, 1);
    check_writing_trials(true, 1);
}

static void every_fp8_number_and_tie_is_stored_right_at_any_scale(void **state)
{
    for (uint32_t dim = 64; dim <= MAX_HEAD_DIM; dim *= 2) {
        while (next_device((struct device_params){.head_count = 1, .head_dim = dim})) {
            uint32_t rows = 0;
            const float *values = hard_fp8_values(dim, &rows);
            float *qkv = host_memory(sizeof *qkv * rows * 3 * dim);
            for (size_t row = 0; row < rows; row++) {
                memcpy(qkv + (3 * row + 2) * dim, values + row * dim, dim * sizeof *qkv);
            }
            struct writing writing = {
                .scene = make_scene(&(struct trial){FP8(1, 1, dim, 16, 0), {{rows, rows}}}),
                .qkv = upload_values(rig.facts.activation_dtype, qkv, rows * 3 * dim)};
            writing.angles = random_angles(&writing.scene, dim);
            check_writing(&writing);
        }
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(keys_and_values_are_rotated_into_their_slots_and_no_others),
        TRIAL_TEST(fp8_entries_have_the_codes_and_scales_of_the_format),
        TRIAL_TEST(the_norms_of_queries_and_keys_take_the_offset),
        TRIAL_TEST(every_fp8_number_and_tie_is_stored_right_at_any_scale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
