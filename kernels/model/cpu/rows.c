// The operations that take each row by itself.
#include <math.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"

enum {
    TASK_VALUES = 1 << 14 // less work than this is not worth another thread's time
};

typedef void row_function(const struct device *device, const void *arguments, size_t row);

struct row_job {
    const struct device *device;
    row_function *function;
    const void *arguments;
    size_t row_count;
    size_t task_rows;
};

static void run_rows(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct row_job *job = argument;
    size_t first = task * job->task_rows;
    for (size_t row = first; row < MIN(first + job->task_rows, job->row_count); row++) {
        job->function(job->device, job->arguments, row);
    }
}

static void for_each_row(const struct device *device, size_t row_count, size_t width,
                         row_function *function, const void *arguments)
{
    struct row_job job = {device, function, arguments, row_count, divide_up(TASK_VALUES, width)};
    thread_pool_run(device->pool, run_rows, &job, (uint32_t)divide_up(row_count, job.task_rows));
}

struct embedding {
    const struct batch_row *rows;
    const struct weight *table;
    const struct drawn *previous;
    float *out;
};

static void embed_row(const struct device *device, const void *arguments, size_t row)
{
    const struct embedding *job = arguments;
    int32_t named = job->rows[row].token;
    uint32_t token = named < 0 ? job->previous[-1 - named].token : (uint32_t)named;
    ASSERT(token < job->table->row_count);
    const struct weight_rows *part = job->table->parts;
    for (; token >= part->count; part++) {
        token -= part->count;
    }
    size_t width = job->table->column_count;
    device->loops->widen(part->dtype, part->values + token * part->stride_bytes, width,
                         job->out + row * width);
}

void cpu_embed(struct device *device, const struct batch *batch, const struct weight *table,
               const struct drawn *previous, void *out)
{
    for_each_row(device, batch->row_count, table->column_count, embed_row,
                 &(struct embedding){batch->rows, table, previous, out});
}

void cpu_rope_angles(struct device *device, const struct batch *batch, const float *frequencies,
                     uint32_t frequency_count, float scale, float *angles)
{
    (void)device;
    for (uint32_t row = 0; row < batch->row_count; row++, angles += 2 * frequency_count) {
        for (uint32_t i = 0; i < frequency_count; i++) {
            float angle = (float)batch->rows[row].position * frequencies[i];
            angles[i] = scale * cosf(angle);
            angles[frequency_count + i] = scale * sinf(angle);
        }
    }
}

struct norming {
    float *residual;
    const float *addend;
    const struct weight *weight;
    float epsilon;
    float *out;
};

static void norm_row(const struct device *device, const void *arguments, size_t row)
{
    const struct norming *job = arguments;
    size_t width = job->weight->row_count;
    float *residual = job->residual + row * width;
    if (job->addend) {
        const float *addend = job->addend + row * width;
        for (size_t i = 0; i < width; i++) {
            residual[i] += addend[i];
        }
    }
    device->loops->norm(residual, job->weight->vector, width, job->epsilon, job->out + row * width);
}

void cpu_add_norm(struct device *device, void *residual, const void *addend,
                  const struct weight *weight, float epsilon, uint32_t row_count, void *out)
{
    ASSERT(weight->vector);
    for_each_row(device, row_count, weight->row_count, norm_row,
                 &(struct norming){residual, addend, weight, epsilon, out});
}

struct rotation {
    const struct batch_row *rows;
    const struct attention_shape *shape;
    const float *angles;
    const struct weight *query_norm;
    const struct weight *key_norm;
    float epsilon;
    float *qkv;
    size_t width;
    char *pages;
};

static void rotate(float *restrict head, const float *restrict angles, size_t half)
{
    for (size_t i = 0; i < half; i++) {
        float first = head[i];
        float second = head[half + i];
        head[i] = first * angles[i] - second * angles[half + i];
        head[half + i] = second * angles[i] + first * angles[half + i];
    }
}

static void rotate_row(const struct device *device, const void *arguments, size_t row)
{
    const struct rotation *job = arguments;
    const struct attention_shape *shape = job->shape;
    size_t dim = shape->head_dim;
    float *heads = job->qkv + row * job->width;
    for (uint32_t i = 0; i < shape->head_count + shape->kv_head_count; i++) {
        const struct weight *norm = i < shape->head_count ? job->query_norm : job->key_norm;
        float *head = heads + i * dim;
        if (norm) {
            device->loops->norm(head, norm->vector, dim, job->epsilon, head);
        }
        rotate(head, job->angles + row * dim, dim / 2);
    }
    int32_t slot = job->rows[row].slot;
    enum dtype dtype = device->params.dtype;
    for (uint32_t head = 0; slot != NO_SLOT && head < shape->kv_head_count; head++) {
        const float *key = heads + (shape->head_count + head) * dim;
        const float *value = key + shape->kv_head_count * dim;
        size_t index =
            cpu_key_index(shape, slot / shape->block_tokens, head, slot % shape->block_tokens);
        for (size_t i = 0; i < dim; i++) {
            dtype_write(dtype, job->pages, index + i, key[i]);
            dtype_write(dtype, job->pages, index + dim + i, value[i]);
        }
    }
}

void cpu_rope_write(struct device *device, const struct batch *batch,
                    const struct attention_shape *shape, const float *angles,
                    const struct weight *query_norm, const struct weight *key_norm, float epsilon,
                    void *qkv, void *pages)
{
    size_t width = (size_t)(shape->head_count + 2 * shape->kv_head_count) * shape->head_dim;
    for_each_row(device, batch->row_count, width, rotate_row,
                 &(struct rotation){batch->rows, shape, angles, query_norm, key_norm, epsilon, qkv,
                                    width, pages});
}

struct gating {
    const float *gate_up;
    size_t width;
    float *out;
};

static void gate_row(const struct device *device, const void *arguments, size_t row)
{
    const struct gating *job = arguments;
    const float *gates = job->gate_up + row * 2 * job->width;
    device->loops->gate(gates, gates + job->width, job->width, job->out + row * job->width);
}

void cpu_gate(struct device *device, const void *gate_up, uint32_t width, uint32_t row_count,
              void *out)
{
    for_each_row(device, row_count, width, gate_row, &(struct gating){gate_up, width, out});
}
