// Every output is a dot product of two rows as they lie in memory, so weights need no repacking,
// and one row is summed in the same order as a thousand. The depth is cut into slices that depend
// on the weight alone. Few rows read the weights directly; for more, a panel of weights is widened
// once and stays in the first-level cache while the rows pass.
#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"

enum {
    PANEL_WEIGHTS = PANEL_TILES * TILE_COLUMNS,
    MOST_SLICE_DEPTH = 640,
    BLOCK_BYTES = 256 * 1024, // of input, to stay in the second-level cache
    BLOCK_ROW_MULTIPLE = 48,  // enough to pay for widening, and whole tiles
    DIRECT_TILES = 2,
    LEAST_TASK_WEIGHTS = 2 * PANEL_WEIGHTS,
};

// A task is a block of rows times a span of weights.
struct linear_job {
    const struct device *device;
    const float *in;
    const struct weight *weight;
    const float *bias;
    float *out;
    uint32_t row_count;
    uint32_t block_rows;
    uint32_t span_weights;
    uint32_t span_count;
    uint32_t slice_depth;
};

struct range {
    uint32_t first;
    uint32_t count;
};

size_t cpu_linear_scratch_bytes(void)
{
    return sizeof(float) * PANEL_WEIGHTS * MOST_SLICE_DEPTH;
}

static void widen_panel(const struct cpu_loops *loops, struct dot_products *dots, float *scratch)
{
    for (struct weight_tile *tile = dots->tiles; tile < dots->tiles + PANEL_TILES; tile++) {
        const char *from = tile->values;
        tile->values = (const char *)scratch;
        for (size_t i = 0; i < tile->count; i++, scratch += dots->depth) {
            loops->widen(dots->dtype, from + i * dots->weight_stride_bytes, dots->depth, scratch);
        }
    }
    dots->weight_stride_bytes = dots->depth * sizeof *scratch;
    dots->dtype = DTYPE_FLOAT32;
}

static void run_panel(const struct linear_job *job, struct range rows,
                      const struct weight_rows *part, const struct weight_tile *tiles,
                      float *scratch)
{
    const struct cpu_loops *loops = job->device->loops;
    size_t depth = job->weight->column_count;
    size_t width = job->weight->row_count;
    size_t value_bytes = dtype_bytes(part->dtype);
    float *out = job->out + rows.first * width;
    for (size_t done = 0; done < depth; done += job->slice_depth) {
        uint32_t slice = (uint32_t)MIN(job->slice_depth, depth - done);
        struct dot_products dots = {
            .in = {job->in + rows.first * depth + done, depth},
            .start = {done == 0 ? job->bias : out, done == 0 ? 0 : width},
            .out = out,
            .out_stride = width,
            .weight_stride_bytes = part->stride_bytes,
            .ahead_bytes = TILE_COLUMNS * slice * value_bytes,
            .dtype = part->dtype,
            .row_count = rows.count,
            .depth = slice,
        };
        for (size_t i = 0; i < PANEL_TILES; i++) {
            dots.tiles[i] = tiles[i];
            dots.tiles[i].values += done * value_bytes;
            dots.tiles[i].ahead += TILE_COLUMNS * done * value_bytes;
        }
        if (rows.count > DIRECT_TILES * loops->tile_rows) {
            widen_panel(loops, &dots, scratch);
        }
        loops->dot(&dots);
    }
}

// A core reads two distant streams faster than one. So the weights are cut into runs, and a panel
// takes the next tile of each while it prefetches the tile after.
static void run_part(const struct linear_job *job, struct range rows,
                     const struct weight_rows *part, uint32_t first_column, float *scratch)
{
    uint32_t run_weights = (uint32_t)divide_up(part->count, PANEL_WEIGHTS) * TILE_COLUMNS;
    for (uint32_t done = 0; done < run_weights; done += TILE_COLUMNS) {
        struct weight_tile tiles[PANEL_TILES];
        for (uint32_t i = 0; i < PANEL_TILES; i++) {
            uint32_t first = MIN(i * run_weights + done, part->count);
            const char *values = part->values + first * part->stride_bytes;
            tiles[i] = (struct weight_tile){values, first_column + first,
                                            MIN(TILE_COLUMNS, part->count - first),
                                            values + TILE_COLUMNS * part->stride_bytes};
        }
        run_panel(job, rows, part, tiles, scratch);
    }
}

static void run_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct linear_job *job = argument;
    struct range rows = {.first = task / job->span_count * job->block_rows};
    rows.count = MIN(job->block_rows, job->row_count - rows.first);
    uint32_t next = task % job->span_count * job->span_weights;
    uint32_t end = MIN(next + job->span_weights, job->weight->row_count);
    uint32_t part_start = 0;
    for (const struct weight_rows *part = job->weight->parts; next < end; part++) {
        uint32_t part_end = MIN(part_start + part->count, end);
        if (next < part_end) {
            struct weight_rows piece = *part;
            piece.values += (next - part_start) * part->stride_bytes;
            piece.count = part_end - next;
            run_part(job, rows, &piece, next, cpu_scratch(job->device, thread));
            next = part_end;
        }
        part_start += part->count;
    }
}

// The size of the fewest pieces of about one size, each a multiple, and none above `most`.
static uint32_t even_share(uint64_t total, uint64_t most, uint64_t multiple)
{
    return (uint32_t)round_up(divide_up(total, divide_up(total, most)), multiple);
}

void cpu_linear(struct device *device, const void *in, const struct weight *weight,
                const struct weight *bias, uint32_t row_count, void *out)
{
    ASSERT(!weight->vector && (!bias || (bias->vector && bias->row_count == weight->row_count)));
    if (row_count == 0 || weight->row_count == 0) {
        return;
    }
    uint64_t fitting_rows = BLOCK_BYTES / (weight->column_count * sizeof(float));
    uint64_t most_rows = MAX(round_down(fitting_rows, BLOCK_ROW_MULTIPLE), BLOCK_ROW_MULTIPLE);
    struct linear_job job = {
        .device = device,
        .in = in,
        .weight = weight,
        .bias = bias ? bias->vector : NULL,
        .out = out,
        .row_count = row_count,
        .block_rows = even_share(row_count, most_rows, device->loops->tile_rows),
        .slice_depth = even_share(weight->column_count, MOST_SLICE_DEPTH, MOST_LANES),
    };
    uint32_t threads = device->params.thread_count;
    uint64_t spans = threads == 1 ? 1 : threads * TASKS_PER_THREAD;
    job.span_weights = (uint32_t)round_up(divide_up(weight->row_count, spans), LEAST_TASK_WEIGHTS);
    job.span_count = (uint32_t)divide_up(weight->row_count, job.span_weights);
    thread_pool_run(device->pool, run_task, &job,
                    job.span_count * (uint32_t)divide_up(row_count, job.block_rows));
}

void cpu_logits(struct device *device, const void *in, const uint32_t *rows, uint32_t count,
                const struct weight *weight, float *logits)
{
    size_t width = weight->column_count;
    ASSERT(count <= device->params.max_draws && width <= device->params.max_width);
    for (uint32_t i = 0; i < count; i++) {
        memcpy(device->gathered + i * width, (const float *)in + rows[i] * width,
               width * sizeof(float));
    }
    cpu_linear(device, device->gathered, weight, NULL, count, logits);
}
