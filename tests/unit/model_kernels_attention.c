// Writing KV to pages, and attending to it, against the plain reference.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/model_batch.h"
#include "tests/support/model_reference.h"

enum {
    MAX_CHUNKS = 8,
    PADDING = 0, // tokens
};

#define EPSILON 1e-6F

struct trial {
    struct attention_shape shape;   // a scale of 0 stands for the usual one
    uint32_t chunks[MAX_CHUNKS][2]; // rows and tokens, of a sequence each
};

struct scene {
    struct paging paging;
    struct test_batch batch;
    struct values qkv;
    size_t width; // of a row of `qkv`
    char name[128];
};

static struct device_params params_for(const struct trial *trial)
{
    return (struct device_params){.head_count = trial->shape.head_count,
                                  .head_dim = trial->shape.head_dim};
}

static struct scene make_scene(const struct trial *trial)
{
    struct attention_shape shape = trial->shape;
    shape.scale = shape.scale > 0 ? shape.scale : 1 / sqrtf((float)shape.head_dim);
    struct chunk chunks[MAX_CHUNKS];
    uint32_t token_counts[MAX_CHUNKS];
    uint32_t count = 0;
    for (; count < MAX_CHUNKS && trial->chunks[count][0] > 0; count++) {
        token_counts[count] = trial->chunks[count][1];
        chunks[count] = (struct chunk){count, trial->chunks[count][0], token_counts[count]};
    }
    struct scene scene = {.paging = make_paging(shape, token_counts, count)};
    scene.batch = make_batch(&scene.paging, chunks, count);
    scene.width = (shape.head_count + 2 * shape.kv_head_count) * shape.head_dim;
    scene.qkv = random_activations(scene.batch.host.row_count * scene.width, 4);
    snprintf(scene.name, sizeof scene.name, "%u/%u heads of %u, blocks of %u, window of %u",
             shape.head_count, shape.kv_head_count, shape.head_dim, shape.block_tokens,
             shape.window_tokens);
    return scene;
}

static const float *fill_pages(const struct scene *scene)
{
    const struct paging *paging = &scene->paging;
    enum dtype dtype = paging->pages.dtype;
    size_t size_bytes = paging->pages.count * dtype_bytes(dtype);
    void *stored = download(paging->pages.memory, size_bytes);
    float *values = host_memory(paging->pages.count * sizeof *values);
    for (uint32_t sequence = 0; sequence < scene->batch.host.sequence_count; sequence++) {
        uint32_t token_count = scene->batch.host.sequences[sequence].token_count;
        for (uint32_t entry = 0; entry < token_count * paging->shape.kv_head_count; entry++) {
            size_t first = key_index(paging, sequence, entry % token_count, entry / token_count);
            for (size_t i = first; i < first + 2 * paging->shape.head_dim; i++) {
                dtype_write(dtype, stored, i, random_value(0, i));
                values[i] = dtype_read(dtype, stored, i);
            }
        }
    }
    upload_to(paging->pages.memory, stored, size_bytes);
    return values;
}

static void expect_sequence(const struct scene *scene, const float *pages, uint32_t index,
                            double *expected)
{
    const struct attention_shape *shape = &scene->paging.shape;
    const struct batch_sequence *sequence = &scene->batch.host.sequences[index];
    const float **entries = host_memory(sequence->token_count * sizeof *entries);
    size_t dim = shape->head_dim;
    for (uint32_t head = 0; head < shape->head_count; head++) {
        uint32_t kv_head = head / (shape->head_count / shape->kv_head_count);
        for (uint32_t position = 0; position < sequence->token_count; position++) {
            entries[position] = pages + key_index(&scene->paging, index, position, kv_head);
        }
        for (uint32_t i = 0; sequence->token_count != PADDING && i < sequence->row_count; i++) {
            size_t row = sequence->first_row + i;
            uint32_t end = scene->batch.host.rows[row].position + 1;
            uint32_t seen = shape->window_tokens ? MIN(shape->window_tokens, end) : end;
            reference_attend(scene->qkv.uploaded + row * scene->width + head * dim,
                             entries + end - seen, seen, dim, shape->scale,
                             expected + (row * shape->head_count + head) * dim);
        }
    }
}

static void check_attention(const struct trial *trial)
{
    struct scene scene = make_scene(trial);
    const float *pages = fill_pages(&scene);
    size_t width = trial->shape.head_count * trial->shape.head_dim;
    struct values out = blank_activations(scene.batch.host.row_count * width);
    rig.ops->attend(rig.device, &scene.batch.device, &scene.paging.shape, scene.qkv.memory,
                    scene.paging.pages.memory, out.memory);
    double *expected = host_memory(out.count * sizeof *expected);
    for (uint32_t i = 0; i < scene.batch.host.sequence_count; i++) {
        expect_sequence(&scene, pages, i, expected);
    }
    assert_values(scene.name, out, expected, width);
}

static void check_trials(const struct trial *trials, size_t count)
{
    for (const struct trial *trial = trials; trial < trials + count; trial++) {
        while (next_device(params_for(trial))) {
            check_attention(trial);
        }
    }
}

#define SHAPE(heads, kv_heads, dim, block, window)                                                 \
    {                                                                                              \
        heads, kv_heads, dim, block, .window_tokens = (window)                                     \
    }

static void decode_mixed_with_prefill_matches_for_every_group_size(void **state)
{
    static const uint32_t groups[] = {1, 3, 4, 7, 8, 16};
    for (size_t i = 0; i < 2 * COUNT_OF(groups); i++) {
        uint32_t group = groups[i / 2];
        uint32_t kv_heads = group < 4 ? 2 : 1;
        struct trial trial = {SHAPE(group * kv_heads, kv_heads, i % 2 ? 128 : 64, 16, 0),
                              {{1, 1}, {1, 70}, {1, PADDING}, {9, 9}, {1, 17}, {3, 66}}};
        check_trials(&trial, 1);
    }
}

static void every_head_size_and_block_size_matches(void **state)
{
    static const uint32_t dims[] = {8, 16, 24, 32, 40, 72, 80, 96, 112, 136, 192, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct trial trial = {SHAPE(4, 2, dims[i], 1U << i % 9, 0), {{1, 67}, {1, 2}, {5, 21}}};
        check_trials(&trial, 1);
    }
    for (uint32_t block = 1; block <= 256; block *= 4) {
        struct trial trial = {SHAPE(2, 1, block & 0x11 ? 128 : 64, block, 0), {{1, 257}, {3, 258}}};
        check_trials(&trial, 1);
    }
}

static void long_prefills_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(3, 1, 64, 16, 0), {{131, 131}}},
        {SHAPE(1, 1, 128, 32, 0), {{1, 64}, {70, 193}}},
        {SHAPE(7, 1, 16, 8, 0), {{30, 128}, {2, 2}, {33, 65}}},
        {SHAPE(104, 1, 8, 16, 0), {{1, 5}, {3, 70}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

static void windows_hide_older_tokens(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(2, 1, 64, 16, 1), {{1, 65}, {70, 70}}},
        {SHAPE(3, 1, 64, 4, 7), {{1, 6}, {1, 7}, {1, 8}, {1, 135}, {140, 200}}},
        {SHAPE(2, 2, 128, 16, 64), {{1, 64}, {1, 65}, {1, 128}, {10, 133}}},
        {SHAPE(2, 1, 24, 64, 100), {{1, 300}, {1, PADDING}, {60, 260}}},
        {SHAPE(4, 1, 64, 16, 700), {{1, 1500}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

static void contexts_long_enough_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(4, 1, 128, 16, 0), {{1, 2049}}},
        {SHAPE(6, 2, 64, 32, 0), {{1, 1000}, {1, PADDING}, {1, 3}}},
        {SHAPE(2, 1, 16, 256, 0), {{1, 9001}, {4, 1027}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

// With this many heads a GPU has blocks enough, as it has in a long prefill.
static void batches_too_wide_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(70, 70, 128, 16, 0), {{40, 40}, {33, 140}}},
        {SHAPE(100, 100, 64, 16, 0),
         {{1, 1}, {1, 17}, {1, PADDING}, {1, 200}, {1, 2}, {1, 3}, {1, 64}, {1, 65}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

// They lie so far apart that one key takes all the weight.
static void scores_whose_exponentials_overflow_match(void **state)
{
    static const struct trial trial = {{4, 1, 64, 16, 0, .scale = 16384}, {{1, 400}, {5, 150}}};
    check_trials(&trial, 1);
}

struct written {
    const float *angles;
    const float *norms[2]; // of queries and of keys
    const float *qkv;
    float *pages; // what has been checked becomes NaN
};

static void check_written_row(const struct scene *scene, const struct written *written,
                              uint32_t sequence, size_t row)
{
    const struct attention_shape *shape = &scene->paging.shape;
    size_t dim = shape->head_dim;
    uint32_t position = scene->batch.host.rows[row].position;
    for (uint32_t head = 0; head < scene->width / dim; head++) {
        size_t start = row * scene->width + head * dim;
        uint32_t role = (head >= shape->head_count) +
                        (head >= shape->head_count + shape->kv_head_count); // query, key, value
        double expected[MAX_HEAD_DIM];
        for (size_t i = 0; i < dim; i++) {
            expected[i] = scene->qkv.uploaded[start + i];
        }
        if (role < 2 && written->norms[role]) {
            reference_norm(expected, written->norms[role], dim, EPSILON);
        }
        if (role < 2) {
            reference_rotate(expected, written->angles + row * dim, dim);
        }
        if (role == 0) {
            assert_close(scene->name, scene->qkv.dtype, written->qkv + start, expected, dim);
            continue;
        }
        uint32_t kv_head = head - shape->head_count - (role - 1) * shape->kv_head_count;
        float *stored = written->pages + key_index(&scene->paging, sequence, position, kv_head) +
                        (role - 1) * dim;
        assert_close(scene->name, rig.params.dtype, stored, expected, dim);
        for (size_t i = 0; i < dim; i++) {
            assert_true(role == 1 || stored[i] == round_to(rig.params.dtype, (float)expected[i]));
            stored[i] = NAN;
        }
    }
}

static void check_writing(const struct trial *trial, bool norms)
{
    struct scene scene = make_scene(trial);
    const struct batch *batch = &scene.batch.host;
    uint32_t dim = trial->shape.head_dim;
    float *angles = host_memory(batch->row_count * dim * sizeof *angles);
    for (size_t i = 0; i < batch->row_count * dim; i++) {
        float angle = 4 * random_value(i / dim, i % (dim / 2));
        angles[i] = i % dim < dim / 2 ? cosf(angle) : sinf(angle);
    }
    struct test_weight query_norm = norms ? make_vector(dim, 1) : (struct test_weight){0};
    struct test_weight key_norm = norms ? make_vector(dim, 2) : (struct test_weight){0};
    rig.ops->rope_write(rig.device, &scene.batch.device, &scene.paging.shape,
                        upload(angles, batch->row_count * dim * sizeof *angles), query_norm.weight,
                        key_norm.weight, EPSILON, scene.qkv.memory, scene.paging.pages.memory);
    struct written written = {angles,
                              {query_norm.values, key_norm.values},
                              download_values(scene.qkv),
                              download_values(scene.paging.pages)};
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        const struct batch_sequence *sequence = &batch->sequences[i];
        for (uint32_t row = 0; sequence->token_count != PADDING && row < sequence->row_count;
             row++) {
            check_written_row(&scene, &written, i, sequence->first_row + row);
        }
    }
    size_t strays = 0;
    for (size_t i = 0; i < scene.paging.pages.count; i++) {
        strays += !isnan(written.pages[i]);
    }
    assert_int_equal(strays, 0);
}

static void keys_and_values_are_rotated_into_their_slots_and_no_others(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(9, 3, 64, 16, 0), {{1, 17}, {1, PADDING}, {21, 30}}},
        {SHAPE(8, 2, 128, 4, 0), {{1, PADDING}, {1, 4}, {6, 9}}},
        {SHAPE(7, 1, 8, 256, 0), {{3, 258}}},
        {SHAPE(2, 2, 72, 1, 0), {{1, 3}, {4, 4}}},
        {SHAPE(1, 1, 256, 8, 0), {{2, 9}}},
    };
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        while (next_device(params_for(&trials[i]))) {
            check_writing(&trials[i], false);
            check_writing(&trials[i], true);
        }
    }
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(keys_and_values_are_rotated_into_their_slots_and_no_others),
        MODEL_TEST(decode_mixed_with_prefill_matches_for_every_group_size),
        MODEL_TEST(every_head_size_and_block_size_matches),
        MODEL_TEST(long_prefills_match),
        MODEL_TEST(windows_hide_older_tokens),
        MODEL_TEST(contexts_long_enough_to_be_split_match),
        MODEL_TEST(batches_too_wide_to_be_split_match),
        MODEL_TEST(scores_whose_exponentials_overflow_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
