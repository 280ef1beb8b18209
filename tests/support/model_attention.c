#include "tests/support/model_attention.h"

#include <math.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/thread_pool.h"
#include "kernels/model/noise.h"
#include "tests/support/model_entries.h"
#include "tests/support/model_reference.h"

#define MOST_REFERENCE_PRODUCTS 6e9

enum {
    MANY_OUTPUTS = 1 << 20,
    FP8_CODES = 256,
};

// The trials for a GPU are large enough to need all the host's processors.
static void run_tasks(thread_pool_task *run, const void *job, uint32_t task_count)
{
    struct thread_pool *pool = NULL;
    assert_ok(thread_pool_open("reference", gpu ? machine_processor_count() : 1, &pool));
    thread_pool_run(pool, run, job, task_count);
    thread_pool_close(pool);
}

struct filling {
    const struct scene *scene;
    uint8_t *stored;
    float *entries;
};

static void fill_head(const void *argument, uint32_t task, uint32_t thread)
{
    const struct filling *job = argument;
    const struct paging *paging = &job->scene->paging;
    const struct attention_shape *shape = &paging->shape;
    struct chunk chunk = job->scene->chunks[task / shape->kv_head_count];
    for (uint32_t token = first_kept_token(shape, chunk); token < chunk.token_count; token++) {
        size_t number = entry_number(paging, chunk.sequence, token, task % shape->kv_head_count);
        fill_entry(shape, job->stored, number, job->entries + number * entry_value_count(shape));
    }
}

struct attention make_attention(const struct trial *trial)
{
    struct scene scene = make_scene(trial);
    const struct attention_shape *shape = &scene.paging.shape;
    struct values pages = scene.paging.pages;
    size_t size_bytes = pages.count * dtype_bytes(pages.dtype);
    size_t entry_count =
        (size_t)scene.paging.block_count * shape->kv_head_count * shape->block_tokens;
    struct filling job = {&scene, download_stored(pages),
                          host_memory(entry_count * entry_value_count(shape) * sizeof(float))};
    run_tasks(fill_head, &job, scene.batch.host.sequence_count * shape->kv_head_count);
    rig.ops->upload(rig.device, pages.memory, job.stored, size_bytes);
    size_t query_count = (size_t)scene.batch.host.row_count * query_row_width(shape);
    return (struct attention){scene, random_activations(query_count, 4), job.stored, job.entries};
}

struct values blank_outputs(const struct scene *scene)
{
    const struct attention_shape *shape = &scene->paging.shape;
    return blank_activations((size_t)scene->batch.host.row_count * shape->head_count *
                             value_dim(shape));
}

struct values run_attend(const struct scene *scene, struct values qkv)
{
    struct values out = blank_outputs(scene);
    rig.ops->attend(rig.device, &scene->batch.device, &scene->paging.shape, qkv.memory,
                    scene->paging.pages.memory, out.memory);
    return out;
}

struct mismatch {
    size_t count;
    size_t place; // of the first in its row
    double expected;
};

struct comparison {
    const struct attention *attention;
    const float *actual;
    uint32_t first_row;
    uint64_t sample_stride; // one in this many heads is compared
    double tolerance;
    struct mismatch *mismatches; // of each row
};

static uint32_t sequence_of(const struct batch *batch, uint32_t row)
{
    uint32_t index = 0;
    while (row >= batch->sequences[index].first_row + batch->sequences[index].row_count) {
        index++;
    }
    return index;
}

static uint32_t count_seen_keys(const struct scene *scene, uint32_t row)
{
    const struct batch_row *own = &scene->batch.host.rows[row];
    uint32_t end = own->slot == NO_SLOT ? 0 : own->position + 1;
    uint32_t window_tokens = scene->paging.shape.window_tokens;
    return window_tokens ? MIN(window_tokens, end) : end;
}

static void expect_head(const struct attention *attention, uint32_t row, uint32_t head, double *out)
{
    const struct scene *scene = &attention->scene;
    const struct attention_shape *shape = &scene->paging.shape;
    uint32_t sequence = sequence_of(&scene->batch.host, row);
    uint32_t kv_head = head / (shape->head_count / shape->kv_head_count);
    uint32_t seen = count_seen_keys(scene, row);
    uint32_t first = scene->batch.host.rows[row].position + 1 - seen;
    const float **entries = malloc((seen + 1) * sizeof *entries);
    ASSERT(entries);
    for (uint32_t i = 0; i < seen; i++) {
        size_t number = entry_number(&scene->paging, sequence, first + i, kv_head);
        entries[i] = attention->entries + number * entry_value_count(shape);
    }
    size_t query = (size_t)row * query_row_width(shape) + head * shape->head_dim;
    reference_attend(shape, attention->qkv.uploaded + query, entries, seen, out);
    free(entries);
}

static bool is_sampled(const struct comparison *job, uint32_t row, uint32_t head)
{
    return noise_bits(row, head) % job->sample_stride == 0;
}

static void compare_row(const void *argument, uint32_t task, uint32_t thread)
{
    const struct comparison *job = argument;
    const struct attention_shape *shape = &job->attention->scene.paging.shape;
    uint32_t row = job->first_row + task;
    size_t dim = value_dim(shape);
    size_t width = shape->head_count * dim;
    double *expected = calloc(width, sizeof *expected);
    ASSERT(expected);
    uint32_t sampled_count = 0;
    for (uint32_t head = 0; head < shape->head_count; head++) {
        if (is_sampled(job, row, head)) {
            expect_head(job->attention, row, head, expected + head * dim);
            sampled_count++;
        }
    }
    double typical =
        root_mean_square(expected, width) * sqrt((double)shape->head_count / MAX(sampled_count, 1));
    struct mismatch *mismatch = &job->mismatches[task];
    for (uint32_t head = 0; head < shape->head_count; head++) {
        bool is_known = is_sampled(job, row, head);
        for (size_t i = head * dim; i < (head + 1) * dim; i++) {
            float actual = job->actual[row * width + i];
            double slack = job->tolerance * (fabs(expected[i]) + typical);
            bool fits = is_known ? fabs(actual - expected[i]) <= slack : isfinite(actual);
            if (!fits && mismatch->count++ == 0) {
                mismatch->place = i;
                mismatch->expected = is_known ? expected[i] : NAN;
            }
        }
    }
    free(expected);
}

// Matrix instructions take the softmax's weights in 16 bits, which puts one step at about five
// standard deviations: too few for a million outputs. Scaled fp8 keys and values may be so rounded
// too, which doubles the deviation.
static double attention_tolerance(const struct attention_shape *shape, struct values out)
{
    double steps = shape->is_fp8 ? 3 : shape->latent_dim || out.count > MANY_OUTPUTS ? 1.5 : 1;
    return tolerance_of(out.dtype) * (out.dtype == DTYPE_FLOAT32 ? 1 : steps);
}

static void report_mismatches(const struct comparison *job, uint32_t row_count)
{
    uint32_t wrong_rows = 0;
    size_t wrong_values = 0;
    uint32_t first = 0;
    for (uint32_t i = 0; i < row_count; i++) {
        first = wrong_rows == 0 ? i : first;
        wrong_rows += job->mismatches[i].count > 0;
        wrong_values += job->mismatches[i].count;
    }
    if (wrong_rows == 0) {
        return;
    }
    const struct scene *scene = &job->attention->scene;
    size_t dim = value_dim(&scene->paging.shape);
    size_t width = scene->paging.shape.head_count * dim;
    uint32_t row = job->first_row + first;
    struct mismatch mismatch = job->mismatches[first];
    struct chunk chunk = scene->chunks[sequence_of(&scene->batch.host, row)];
    fail_trial(scene->name,
               "row %u (position %u of sequence %u, which has %u rows and %u tokens), head %zu, "
               "column %zu is %.9g, not %.9g; %zu values are wrong, in %u of %u rows",
               row, scene->batch.host.rows[row].position, chunk.sequence, chunk.row_count,
               chunk.token_count, mismatch.place / dim, mismatch.place % dim,
               job->actual[row * width + mismatch.place], mismatch.expected, wrong_values,
               wrong_rows, row_count);
}

void expect_attention(const struct attention *attention, struct values out, uint32_t first_sequence,
                      uint32_t sequence_count)
{
    const struct scene *scene = &attention->scene;
    const struct attention_shape *shape = &scene->paging.shape;
    const struct batch_sequence *first = &scene->batch.host.sequences[first_sequence];
    const struct batch_sequence *last = first + sequence_count - 1;
    uint32_t row_count = last->first_row + last->row_count - first->first_row;
    double products = 0;
    for (uint32_t i = 0; i < row_count; i++) {
        products += (double)count_seen_keys(scene, first->first_row + i) * shape->head_count *
                    (shape->head_dim + value_dim(shape));
    }
    struct comparison job = {
        .attention = attention,
        .actual = download_values(out),
        .first_row = first->first_row,
        .sample_stride = 1 + (uint64_t)(products / MOST_REFERENCE_PRODUCTS),
        .tolerance = attention_tolerance(shape, out),
        .mismatches = host_memory(row_count * sizeof *job.mismatches),
    };
    run_tasks(compare_row, &job, row_count);
    report_mismatches(&job, row_count);
}

void check_trials(const struct trial *trials, size_t count)
{
    for (const struct trial *trial = trials; trial < trials + count; trial++) {
        while (next_sampled_device(trial_params(trial))) {
            struct attention attention = make_attention(trial);
            struct values out = run_attend(&attention.scene, attention.qkv);
            expect_attention(&attention, out, 0, attention.scene.batch.host.sequence_count);
        }
    }
}

void check_both_formats(const struct trial *trials, size_t count)
{
    for (size_t i = 0; i < 2 * count; i++) {
        struct trial trial = trials[i / 2];
        trial.shape.is_fp8 = i % 2;
        check_trials(&trial, 1);
    }
}

void check_gpu_trials(const struct trial *trials, size_t count)
{
    if (!gpu) {
        skip();
    }
    check_trials(trials, count);
}

// The values of the sequences' first tokens share out the codes, with scales of 1. Returns them.
static const float *store_every_code(const struct attention *attention)
{
    const struct scene *scene = &attention->scene;
    const struct attention_shape *shape = &scene->paging.shape;
    uint32_t dim = value_dim(shape);
    uint32_t offset = shape->latent_dim ? 0 : dim;
    uint8_t *stored = download_stored(scene->paging.pages);
    float *values = host_memory(sizeof *values * dim * scene->batch.host.sequence_count);
    for (uint32_t sequence = 0; sequence < scene->batch.host.sequence_count; sequence++) {
        struct entry entry =
            find_entry(shape, stored, entry_number(&scene->paging, sequence, 0, 0));
        for (struct entry_part *part = entry.parts; part < entry.parts + entry.part_count; part++) {
            if (!part->scale || part->first < offset) {
                continue;
            }
            dtype_write(part->dtype, part->scale, 0, 1);
            for (uint32_t i = 0; i < part->count; i++) {
                uint32_t index = sequence * dim + part->first - offset + i;
                part->bytes[i] = isnan(reference_fp8_value((uint8_t)index)) ? 0 : (uint8_t)index;
                values[index] = (float)reference_fp8_value(part->bytes[i]);
            }
        }
    }
    rig.ops->upload(rig.device, scene->paging.pages.memory, stored,
                    scene->paging.pages.count * dtype_bytes(scene->paging.pages.dtype));
    return values;
}

void check_every_fp8_code(struct attention_shape shape, uint32_t row_count)
{
    size_t dim = value_dim(&shape);
    struct trial trial = {shape, {{row_count, row_count}}, (uint32_t)divide_up(FP8_CODES, dim)};
    while (next_device(trial_params(&trial))) {
        struct attention attention = make_attention(&trial);
        const float *expected = store_every_code(&attention);
        struct values out = run_attend(&attention.scene, attention.qkv);
        const float *actual = download_values(out);
        for (size_t i = 0; i < trial.copies * dim; i++) {
            float read = actual[i / dim * row_count * shape.head_count * dim + i % dim];
            if (!(fabsf(read - expected[i]) <= tolerance_of(out.dtype) * fabsf(expected[i]))) {
                fail_trial(attention.scene.name, "with %u rows, code 0x%02zx is read as %a, not %a",
                           row_count, i % FP8_CODES, read, expected[i]);
                break;
            }
        }
    }
}
