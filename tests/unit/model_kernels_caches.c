// Plain entries as `rope_write` stores them, and attention to those in fp8.
#include <stdio.h>
#include <string.h>

#include "tests/support/model_attention.h"
#include "tests/support/model_entries.h"
#include "tests/support/model_reference.h"

#define EPSILON 1e-6F

#define FP8(heads, kv_heads, dim, block, window)                                                   \
    .shape = {heads, kv_heads, dim, block, .window_tokens = (window), .is_fp8 = true}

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
        {FP8(9, 3, 64, 16, 0), {{1, 17}, {1, PADDING}, {21, 30}}},
        {FP8(8, 2, 128, 4, 0), {{1, PADDING}, {1, 4}, {6, 9}}},
        {FP8(7, 1, 8, 256, 0), {{3, 258}}},
        {FP8(2, 2, 72, 1, 0), {{1, 3}, {4, 4}}},
        {FP8(3, 3, 24, 2, 0), {{5, 8}}},
        {FP8(1, 1, 256, 8, 0), {{2, 9}}},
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

static void every_fp8_code_is_read_right(void **state)
{
    static const uint32_t dims[] = {40, 64, 128, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct attention_shape shape = {4, 1, dims[i], 16, .is_fp8 = true};
        check_every_fp8_code(shape, 1);
        check_every_fp8_code(shape, 5);
    }
}

static void fp8_decode_mixed_with_prefill_matches_for_every_group_size(void **state)
{
    static const uint32_t groups[] = {1, 3, 4, 7, 8, 16};
    for (uint32_t i = 0; i < 3 * COUNT_OF(groups); i++) {
        uint32_t group = groups[i / 3];
        uint32_t kv_heads = group < 4 ? 2 : 1;
        struct trial trial = {FP8(group * kv_heads, kv_heads, 64U << i % 3, 16, 0),
                              {{1, 1}, {1, 70}, {1, PADDING}, {9, 9}, {1, 17}, {3, 66}}};
        check_trials(&trial, 1);
    }
}

static void fp8_matches_for_every_head_size_and_block_size(void **state)
{
    static const uint32_t dims[] = {8, 16, 24, 32, 40, 72, 80, 96, 112, 136, 192, 248};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct trial trial = {FP8(4, 2, dims[i], 1U << i % 9, 0), {{1, 67}, {1, 2}, {5, 21}}};
        check_trials(&trial, 1);
    }
    for (uint32_t i = 0; i < 9; i++) {
        struct trial trial = {FP8(2, 1, 64U << i % 3, 1U << i, 0), {{1, 257}, {3, 258}}};
        check_trials(&trial, 1);
    }
}

static void fp8_drafts_of_every_length_match(void **state)
{
    for (uint32_t rows = 2; rows <= 17; rows++) {
        struct trial trial = {FP8(rows % 2 ? 4 : 3, 1, 64U << rows % 3, 16, 0),
                              {{1, 9}, {rows, 60 + rows}, {19 - rows, 20}}};
        check_trials(&trial, 1);
    }
}

static void fp8_prefills_windows_and_split_contexts_match(void **state)
{
    static const struct trial trials[] = {
        {FP8(3, 1, 64, 16, 0), {{131, 131}}},
        {FP8(1, 1, 128, 32, 0), {{1, 64}, {70, 193}}},
        {FP8(2, 1, 256, 16, 0), {{35, 100}}},
        {FP8(104, 1, 8, 16, 0), {{1, 5}, {3, 70}}},
        {FP8(3, 1, 64, 4, 7), {{1, 135}, {1, 99}, {1, 6}, {1, 8}, {140, 200}}},
        {FP8(2, 2, 128, 16, 64), {{1, 300}, {1, 128}, {1, 65}, {10, 133}}},
        {FP8(4, 2, 256, 16, 40), {{1, 500}, {1, 333}, {7, 190}, {20, 150}}},
        {FP8(2, 1, 24, 64, 100), {{1, 300}, {1, PADDING}, {60, 260}}},
        {FP8(4, 1, 128, 16, 0), {{1, 2049}}},
        {FP8(6, 2, 64, 32, 0), {{1, 1000}, {1, PADDING}, {1, 3}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

static void on_a_gpu_fp8_matches_in_large_batches_and_long_contexts(void **state)
{
    static const struct trial trials[] = {
        {FP8(16, 2, 128, 16, 0), {{1, 4096}}, .copies = 64},
        {FP8(32, 8, 128, 16, 0), {{1, 20001}, {1, PADDING}, {1, 300}}},
        {FP8(100, 100, 64, 16, 0), {{1, 200}, {1, PADDING}, {1, 17}}, .copies = 4},
        {FP8(8, 4, 256, 16, 1024), {{1, 4096}, {1, 700}}, .copies = 16},
        {FP8(4, 1, 256, 32, 512), {{1, 3000}, {5, 3000}, {1100, 2500}}},
        {FP8(32, 8, 128, 16, 0), {{700, 1500}, {130, 130}}},
        {FP8(9, 3, 64, 16, 0), {{5, 6000}, {17, 3000}, {300, 1000}}, .copies = 2},
    };
    check_gpu_trials(trials, COUNT_OF(trials));
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(keys_and_values_are_rotated_into_their_slots_and_no_others),
        TRIAL_TEST(fp8_entries_have_the_codes_and_scales_of_the_format),
        TRIAL_TEST(the_norms_of_queries_and_keys_take_the_offset),
        TRIAL_TEST(every_fp8_number_and_tie_is_stored_right_at_any_scale),
        TRIAL_TEST(every_fp8_code_is_read_right),
        TRIAL_TEST(fp8_decode_mixed_with_prefill_matches_for_every_group_size),
        TRIAL_TEST(fp8_matches_for_every_head_size_and_block_size),
        TRIAL_TEST(fp8_drafts_of_every_length_match),
        TRIAL_TEST(fp8_prefills_windows_and_split_contexts_match),
        TRIAL_TEST(on_a_gpu_fp8_matches_in_large_batches_and_long_contexts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
