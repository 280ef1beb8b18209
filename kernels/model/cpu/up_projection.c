// The products around latent attention. A task is one head of a block of rows.
#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"

enum {
    BLOCK_ROWS = 48, // whole tiles
    STRIP_COLUMNS = PRODUCT_WIDTH_MULTIPLE,
};

struct head_job {
    const struct device *device;
    struct up_projection up;
    const float *in;
    float *out;
    uint32_t row_count;
    uint32_t in_dim; // of a head
    uint32_t out_dim;
};

struct head_task {
    struct float_rows in;
    float *out;
    size_t out_stride;
    uint32_t row_count;
    struct weight_rows weights; // the head's
};

// A run of the columns of a head's rows of key, widened, and its product with a block's queries.
struct strip {
    float keys[MAX_HEAD_DIM][STRIP_COLUMNS];
    float products[BLOCK_ROWS][STRIP_COLUMNS];
};

size_t cpu_absorb_scratch_bytes(void)
{
    return sizeof(struct strip);
}

static struct head_task find_task(const struct head_job *job, uint32_t number)
{
    size_t head_count = job->up.head_count;
    size_t head = number % head_count;
    uint32_t first_row = number / job->up.head_count * BLOCK_ROWS;
    size_t first_head = first_row * head_count + head;
    struct head_task task = {
        .in = {job->in + first_head * job->in_dim, head_count * job->in_dim},
        .out = job->out + first_head * job->out_dim,
        .out_stride = head_count * job->out_dim,
        .row_count = MIN(BLOCK_ROWS, job->row_count - first_row),
        .weights = job->up.weight->parts[0],
    };
    task.weights.count /= job->up.head_count;
    task.weights.values += head * task.weights.count * task.weights.stride_bytes;
    return task;
}

static void run_tasks(const struct head_job *job,
                      void (*run)(const void *job, uint32_t number, uint32_t thread))
{
    ASSERT(job->up.weight->part_count == 1 && job->up.plain_dim <= MAX_HEAD_DIM);
    thread_pool_run(job->device->pool, run, job,
                    job->up.head_count * (uint32_t)divide_up(job->row_count, BLOCK_ROWS));
}

static void absorb_head(const void *argument, uint32_t number, uint32_t thread)
{
    const struct head_job *job = argument;
    const struct cpu_loops *loops = job->device->loops;
    struct head_task task = find_task(job, number);
    struct strip *strip = cpu_scratch(job->device, thread);
    const char *keys[MAX_HEAD_DIM];
    size_t latent_dim = job->up.weight->column_count;
    for (size_t first = 0; first < latent_dim; first += STRIP_COLUMNS) {
        size_t count = MIN(STRIP_COLUMNS, latent_dim - first);
        const char *from = task.weights.values + first * dtype_bytes(task.weights.dtype);
        for (size_t i = 0; i < job->up.plain_dim; i++, from += task.weights.stride_bytes) {
            loops->widen(task.weights.dtype, from, count, strip->keys[i]);
            memset(strip->keys[i] + count, 0, (STRIP_COLUMNS - count) * sizeof(float));
            keys[i] = (const char *)strip->keys[i];
        }
        loops->multiply(&(struct product){
            .left = task.in,
            .right = keys,
            .dtype = DTYPE_FLOAT32,
            .out = (float *)strip->products,
            .row_count = task.row_count,
            .depth = job->up.plain_dim,
            .width = STRIP_COLUMNS,
        });
        for (size_t row = 0; row < task.row_count; row++) {
            memcpy(task.out + row * task.out_stride + first, strip->products[row],
                   count * sizeof(float));
        }
    }
}

void cpu_absorb_queries(struct device *device, struct up_projection up, const void *queries,
                        uint32_t row_count, void *absorbed)
{
    run_tasks(&(struct head_job){device, up, queries, absorbed, row_count,
                                 up.plain_dim + up.rope_dim, up.weight->column_count + up.rope_dim},
              absorb_head);
}

static void expand_head(const void *argument, uint32_t number, uint32_t thread)
{
    (void)thread;
    const struct head_job *job = argument;
    struct head_task task = find_task(job, number);
    size_t stride_bytes = task.weights.stride_bytes;
    struct dot_products dots = {
        .in = task.in,
        .out = task.out,
        .out_stride = task.out_stride,
        .weight_stride_bytes = stride_bytes,
        .ahead_bytes = TILE_COLUMNS * stride_bytes,
        .dtype = task.weights.dtype,
        .row_count = task.row_count,
        .depth = job->in_dim,
    };
    _Static_assert(WIDTH_MULTIPLE % (PANEL_TILES * TILE_COLUMNS) == 0, "a head is whole panels");
    for (uint32_t column = 0; column < job->out_dim;) {
        for (size_t i = 0; i < PANEL_TILES; i++, column += TILE_COLUMNS) {
            const char *values = task.weights.values + (job->up.plain_dim + column) * stride_bytes;
            dots.tiles[i] = (struct weight_tile){values, column, TILE_COLUMNS,
                                                 values + PANEL_TILES * dots.ahead_bytes};
        }
        job->device->loops->dot(&dots);
    }
}

void cpu_expand_values(struct device *device, struct up_projection up, const void *latents,
                       uint32_t row_count, void *out)
{
    uint32_t out_dim = up.weight->row_count / up.head_count - up.plain_dim;
    run_tasks(
        &(struct head_job){device, up, latents, out, row_count, up.weight->column_count, out_dim},
        expand_head);
}
