// The operations that take each row by itself.
#include "base/util.h"
#include "kernels/model/cpu/device.h"

enum {
    TASK_VALUES = 1 << 14 // less work than this is not worth another thread's time
};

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

void cpu_for_each_row(const struct device *device, size_t row_count, size_t width,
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
    float *out = job->out + row * width;
    device->loops->widen(part->dtype, part->values + token * part->stride_bytes, width, out);
    float scale = device->params.embedding_scale;
    for (size_t i = 0; scale != 0 && i < width; i++) {
        out[i] *= scale;
    }
}

void cpu_embed(struct device *device, const struct batch *batch, const struct weight *table,
               const struct drawn *previous, void *out)
{
    cpu_for_each_row(device, batch->row_count, table->column_count, embed_row,
                     &(struct embedding){batch->rows, table, previous, out});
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
    device->loops->norm(residual, job->weight->vector, device->params.norm_offset, width,
                        job->epsilon, job->out + row * width);
}

void cpu_add_norm(struct device *device, void *residual, const void *addend,
                  const struct weight *weight, float epsilon, uint32_t row_count, void *out)
{
    ASSERT(weight->vector);
    cpu_for_each_row(device, row_count, weight->row_count, norm_row,
                     &(struct norming){residual, addend, weight, epsilon, out});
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
    device->loops->gate(device->params.has_gelu, gates, gates + job->width, job->width,
                        job->out + row * job->width);
}

void cpu_gate(struct device *device, const void *gate_up, uint32_t width, uint32_t row_count,
              void *out)
{
    cpu_for_each_row(device, row_count, width, gate_row, &(struct gating){gate_up, width, out});
}
