// The build compiles this file once for each instruction set, and names its table CPU_LOOPS.
// An INLINE function is called with a constant dtype and row count, and so keeps its sums in
// registers.
#include "kernels/model/cpu/loops.h"

#include <math.h>

#include "base/util.h"
#include "kernels/model/cpu/vector.h"
#include "kernels/model/ops.h"

#ifdef __SANITIZE_ADDRESS__
#define UNROLLED // with a check at every access, unrolled loops take very long to compile
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

enum {
    SUM_RUN = 1024, // values that are added as floats before they join a double
};

// Calls function(rows, ...) with `rows`, which comes from next_tile_rows, as a constant.
#define WITH_ROWS(rows, function, ...)                                                             \
    ((rows) == TILE_ROWS            ? function(TILE_ROWS, __VA_ARGS__)                             \
     : TILE_ROWS > 3 && (rows) == 3 ? function(3, __VA_ARGS__)                                     \
     : (rows) == 2                  ? function(2, __VA_ARGS__)                                     \
                                    : function(1, __VA_ARGS__))

// Calls function(dtype, ...) with `dtype` as a constant.
#define WITH_DTYPE(dtype, function, ...)                                                           \
    ((dtype) == DTYPE_FLOAT32    ? function(DTYPE_FLOAT32, __VA_ARGS__)                            \
     : (dtype) == DTYPE_BFLOAT16 ? function(DTYPE_BFLOAT16, __VA_ARGS__)                           \
                                 : function(DTYPE_FLOAT16, __VA_ARGS__))

INLINE size_t next_tile_rows(size_t left)
{
    if (left == 4) {
        return 2; // a tile of one row would wait on its own sums
    }
    return left >= TILE_ROWS ? TILE_ROWS : MIN(left, 3);
}

struct prefetching {
    size_t done_bytes;
    size_t pace_bytes; // for each vector of depth
};

INLINE void dot_step(size_t rows, enum dtype dtype, struct float_rows in,
                     const char *const weights[TILE_COLUMNS], size_t index, size_t count,
                     vector sums[][TILE_COLUMNS])
{
    vector inputs[TILE_ROWS];
    UNROLLED
    for (size_t row = 0; row < rows; row++) {
        inputs[row] = load(in.values + row * in.stride + index, count);
    }
    UNROLLED
    for (size_t column = 0; column < TILE_COLUMNS; column++) {
        vector weight = load_as(dtype, weights[column], index, count);
        UNROLLED
        for (size_t row = 0; row < rows; row++) {
            sums[row][column] = multiply_add(inputs[row], weight, sums[row][column]);
        }
    }
}

static void add_some(const float *start, quad sums, size_t count, float *out)
{
    for (size_t i = 0; i < count; i++) {
        out[i] = sums[i] + start[i];
    }
}

INLINE void dot_tile(size_t rows, enum dtype dtype, const struct dot_products *job,
                     size_t first_row, const struct weight_tile *tile, struct prefetching ahead)
{
    static const float zeros[TILE_COLUMNS];
    const char *weights[TILE_COLUMNS];
    UNROLLED
    for (size_t column = 0; column < TILE_COLUMNS; column++) {
        weights[column] = tile->values + MIN(column, tile->count - 1) * job->weight_stride_bytes;
    }
    struct float_rows in = {job->in.values + first_row * job->in.stride, job->in.stride};
    vector sums[TILE_ROWS][TILE_COLUMNS] = {0};
    size_t whole = round_down(job->depth, LANES);
    for (size_t index = 0; index < whole; index += LANES) {
        UNROLLED
        for (size_t i = 0; i < PANEL_TILES; i++) {
            __builtin_prefetch(job->tiles[i].ahead + ahead.done_bytes);
        }
        ahead.done_bytes += ahead.pace_bytes;
        dot_step(rows, dtype, in, weights, index, LANES, sums);
    }
    if (LANES > 8 && whole < job->depth) {
        dot_step(rows, dtype, in, weights, whole, LANES / 2, sums);
    }
    struct float_rows start = {zeros, 0};
    if (job->start.values) {
        start = job->start;
        start.values += first_row * start.stride + tile->first_column;
    }
    size_t out_stride = job->out_stride;
    float *out = job->out + first_row * out_stride + tile->first_column;
    quad totals[TILE_ROWS];
    UNROLLED
    for (size_t row = 0; row < rows; row++) {
        totals[row] = sum_lanes_of_four(sums[row]);
    }
    for (size_t row = 0; row < rows; row++, start.values += start.stride, out += out_stride) {
        if (tile->count == TILE_COLUMNS) {
            quad before;
            memcpy(&before, start.values, sizeof before);
            quad total = totals[row] + before;
            memcpy(out, &total, sizeof total);
        } else {
            add_some(start.values, totals[row], tile->count, out);
        }
    }
}

INLINE void dot_as(enum dtype dtype, const struct dot_products *job)
{
    size_t steps = divide_up(job->depth, LANES);
    size_t passes = divide_up(job->row_count, TILE_ROWS) * PANEL_TILES;
    struct prefetching ahead = {0, divide_up(job->ahead_bytes, passes * steps)};
    for (size_t row = 0; row < job->row_count;) {
        size_t rows = next_tile_rows(job->row_count - row);
        for (size_t i = 0; i < PANEL_TILES && job->tiles[i].count > 0; i++) {
            WITH_ROWS(rows, dot_tile, dtype, job, row, &job->tiles[i], ahead);
            ahead.done_bytes += ahead.pace_bytes * steps;
        }
        row += rows;
    }
}

static void dot(const struct dot_products *job)
{
    WITH_DTYPE(job->dtype, dot_as, job);
}

INLINE void multiply_tile(size_t rows, enum dtype dtype, const struct product *job,
                          size_t first_row, size_t first_column)
{
    const float *left = job->left.values + first_row * job->left.stride;
    vector sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (size_t index = 0; index < job->depth; index++) {
        const char *right = job->right[index] + first_column * dtype_bytes(dtype);
        vector factors[TILE_ROWS];
        UNROLLED
        for (size_t row = 0; row < rows; row++) {
            factors[row] = splat(left[row * job->left.stride + index]);
        }
        UNROLLED
        for (size_t column = 0; column < TILE_COLUMNS; column++) {
            vector values = load_as(dtype, right, column * LANES, LANES);
            UNROLLED
            for (size_t row = 0; row < rows; row++) {
                sums[row][column] = multiply_add(factors[row], values, sums[row][column]);
            }
        }
    }
    size_t width = job->width;
    float *out = job->out + first_row * width + first_column;
    UNROLLED
    for (size_t row = 0; row < rows; row++) {
        UNROLLED
        for (size_t column = 0; column < TILE_COLUMNS; column++) {
            store(out + row * width + column * LANES, sums[row][column], LANES);
        }
    }
}

INLINE void multiply_as(enum dtype dtype, const struct product *job)
{
    for (size_t row = 0; row < job->row_count;) {
        size_t rows = next_tile_rows(job->row_count - row);
        for (size_t column = 0; column < job->width; column += TILE_COLUMNS * LANES) {
            WITH_ROWS(rows, multiply_tile, dtype, job, row, column);
        }
        row += rows;
    }
}

static void multiply(const struct product *job)
{
    WITH_DTYPE(job->dtype, multiply_as, job);
}

INLINE void widen_as(enum dtype dtype, const void *from, size_t count, float *to)
{
    size_t whole = round_down(count, LANES);
    for (size_t i = 0; i < whole; i += LANES) {
        store(to + i, load_as(dtype, from, i, LANES), LANES);
    }
    if (LANES > 8 && whole < count) {
        store(to + whole, load_as(dtype, from, whole, LANES / 2), LANES / 2);
    }
}

static void widen(enum dtype dtype, const void *from, size_t count, float *to)
{
    WITH_DTYPE(dtype, widen_as, from, count, to);
}

INLINE void transpose_some(enum dtype dtype, const char *const *rows, size_t first, size_t count,
                           float *to, size_t to_stride)
{
    vector zipped[2][2];
    vector columns[4];
    UNROLLED
    for (size_t i = 0; i < 2; i++) {
        zip_quads(load_as(dtype, rows[i], first, count), load_as(dtype, rows[i + 2], first, count),
                  &zipped[0][i], &zipped[1][i]);
    }
    zip_quads(zipped[0][0], zipped[0][1], &columns[0], &columns[1]);
    zip_quads(zipped[1][0], zipped[1][1], &columns[2], &columns[3]);
    UNROLLED
    for (int lane = 0; lane < (int)count; lane += 4) {
        UNROLLED
        for (size_t i = 0; i < 4; i++) {
            quad column = quad_at(columns[i], lane);
            memcpy(to + (first + lane + i) * to_stride, &column, sizeof column);
        }
    }
}

INLINE void transpose_as(enum dtype dtype, const char *const *rows, size_t column_count, float *to,
                         size_t to_stride)
{
    const char *const held[TRANSPOSED_ROWS] = {rows[0], rows[1], rows[2], rows[3]};
    size_t whole = round_down(column_count, LANES);
    for (size_t first = 0; first < whole; first += LANES) {
        transpose_some(dtype, held, first, LANES, to, to_stride);
    }
    if (LANES > 8 && whole < column_count) {
        transpose_some(dtype, held, whole, LANES / 2, to, to_stride);
    }
}

static void transpose(enum dtype dtype, const char *const *rows, size_t column_count, float *to,
                      size_t to_stride)
{
    WITH_DTYPE(dtype, transpose_as, rows, column_count, to, to_stride);
}

static void blend(float *sums, float keep, const float *addends, float take, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vector kept = load(sums + i, LANES) * keep;
        store(sums + i, multiply_add(load(addends + i, LANES), splat(take), kept), LANES);
    }
}

static float largest(const float *values, size_t count)
{
    vector lanes = splat(-INFINITY);
    size_t whole = round_down(count, LANES);
    for (size_t i = 0; i < whole; i += LANES) {
        lanes = larger(load(values + i, LANES), lanes);
    }
    float most = lanes[0];
    UNROLLED
    for (int lane = 1; lane < LANES; lane++) {
        most = MAX(lanes[lane], most);
    }
    for (size_t i = whole; i < count; i++) {
        most = MAX(values[i], most);
    }
    return most;
}

static float exponentiate(const float *values, size_t count, float most, float scale, float *out)
{
    double total = 0;
    size_t whole = round_down(count, LANES);
    for (size_t i = 0; i < whole;) {
        vector sums = {0};
        for (size_t end = MIN(i + SUM_RUN, whole); i < end; i += LANES) {
            vector powers = power_of_two((load(values + i, LANES) - most) * scale);
            store(out + i, powers, LANES);
            sums += powers;
        }
        total += sum_lanes(sums);
    }
    for (size_t i = whole; i < count; i++) {
        out[i] = power_of_two(splat((values[i] - most) * scale))[0];
        total += out[i];
    }
    return (float)total;
}

static void norm(const float *values, const float *weights, float offset, size_t count,
                 float epsilon, float *out)
{
    size_t whole = round_down(count, LANES);
    vector rest = load(values + whole, count - whole);
    vector squares = rest * rest;
    for (size_t i = 0; i < whole; i += LANES) {
        vector some = load(values + i, LANES);
        squares = multiply_add(some, some, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / (float)count + epsilon);
    for (size_t i = 0; i < count; i++) {
        out[i] = values[i] * scale * (weights[i] + offset);
    }
}

INLINE void gate_some(bool is_gelu, const float *gates, const float *ups, size_t count, float *out)
{
    vector values = load(gates, count);
    vector logits = is_gelu ? values * (GELU_LINEAR + GELU_CUBIC * values * values) : values;
    vector powers = power_of_two(smaller(splat(EXPONENT_BIAS), logits * -LOG2_E));
    store(out, values / (1 + powers) * load(ups, count), count);
}

INLINE void gate_with(bool is_gelu, const float *gates, const float *ups, size_t count, float *out)
{
    size_t whole = round_down(count, LANES);
    for (size_t i = 0; i < whole; i += LANES) {
        gate_some(is_gelu, gates + i, ups + i, LANES, out + i);
    }
    if (whole < count) {
        gate_some(is_gelu, gates + whole, ups + whole, count - whole, out + whole);
    }
}

static void gate(bool is_gelu, const float *gates, const float *ups, size_t count, float *out)
{
    if (is_gelu) {
        gate_with(true, gates, ups, count, out);
    } else {
        gate_with(false, gates, ups, count, out);
    }
}

const struct cpu_loops CPU_LOOPS = {
    .name = CPU_LOOPS_NAME,
    .tile_rows = TILE_ROWS,
    .dot = dot,
    .multiply = multiply,
    .widen = widen,
    .transpose = transpose,
    .blend = blend,
    .largest = largest,
    .exponentiate = exponentiate,
    .norm = norm,
    .gate = gate,
};
