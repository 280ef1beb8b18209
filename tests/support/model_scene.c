#include "tests/support/model_scene.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum {
    NAME_BYTES = 256,
    MOST_REPORTS = 40, // in one test
    COPY_STEP_TOKENS = 7,
    LEAST_MAX_ROWS = 512,
};

static size_t failure_count;

void run_trial_test(void **state)
{
    failure_count = 0;
    (*(CMUnitTestFunction *)*state)(state);
    if (failure_count > 0) {
        fail_msg("%zu checks failed", failure_count);
    }
}

void fail_trial(const char *name, const char *format, ...)
{
    char text[2 * NAME_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (failure_count++ < MOST_REPORTS) {
        print_error("%s, %s, %s: %s\n", rig.facts.name, dtype_name(rig.params.dtype), name, text);
    }
}

const char *name_shape(const struct attention_shape *shape)
{
    char *name = host_memory(NAME_BYTES);
    snprintf(name, NAME_BYTES, "%s%u/%u heads of %u, latent %u, blocks of %u, window %u",
             shape->is_fp8 ? "fp8, " : "", shape->head_count, shape->kv_head_count, shape->head_dim,
             shape->latent_dim, shape->block_tokens, shape->window_tokens);
    return name;
}

uint32_t query_row_width(const struct attention_shape *shape)
{
    uint32_t others = shape->latent_dim ? 0 : 2 * shape->kv_head_count;
    return (shape->head_count + others) * shape->head_dim;
}

static uint32_t count_sequences(const struct trial *trial)
{
    uint32_t count = 0;
    while (count < MAX_CHUNKS && trial->chunks[count][0] > 0) {
        count++;
    }
    return count * MAX(trial->copies, 1);
}

static struct chunk chunk_of(const struct trial *trial, uint32_t sequence)
{
    uint32_t copies = MAX(trial->copies, 1);
    const uint32_t *chunk = trial->chunks[sequence / copies];
    uint32_t earlier = chunk[1] - MIN(chunk[0], chunk[1]);
    uint32_t shorter = MIN(sequence % copies * COPY_STEP_TOKENS, earlier);
    return (struct chunk){sequence, chunk[0], chunk[1] - shorter};
}

struct device_params trial_params(const struct trial *trial)
{
    uint32_t sequence_count = count_sequences(trial);
    uint32_t row_count = 0;
    for (uint32_t i = 0; i < sequence_count; i++) {
        row_count += chunk_of(trial, i).row_count;
    }
    return (struct device_params){.max_rows = MAX(row_count, LEAST_MAX_ROWS),
                                  .head_count = trial->shape.head_count,
                                  .head_dim = trial->shape.head_dim};
}

struct scene make_scene(const struct trial *trial)
{
    struct attention_shape shape = trial->shape;
    shape.scale = shape.scale > 0 ? shape.scale : 1 / sqrtf((float)shape.head_dim);
    uint32_t count = count_sequences(trial);
    struct chunk *chunks = host_memory(count * sizeof *chunks);
    uint32_t *token_counts = host_memory(count * sizeof *token_counts);
    for (uint32_t i = 0; i < count; i++) {
        chunks[i] = chunk_of(trial, i);
        token_counts[i] = chunks[i].token_count;
    }
    struct paging paging = make_paging(shape, token_counts, count);
    return (struct scene){paging, make_batch(&paging, chunks, count), chunks, name_shape(&shape)};
}

struct values random_angles(const struct scene *scene, uint32_t dim)
{
    size_t count = (size_t)scene->batch.host.row_count * dim;
    float *angles = host_memory(count * sizeof *angles);
    for (size_t i = 0; i < count; i++) {
        float angle = 4 * random_value(i / dim, i % (dim / 2));
        angles[i] = i % dim < dim / 2 ? cosf(angle) : sinf(angle);
    }
    return upload_values(DTYPE_FLOAT32, angles, count);
}
