// The inner loops of the CPU's operations, once for each instruction set.
//
// Within one set, the bits of a result depend only on the values that go into it: not on how many
// rows or weights are computed beside it, nor on its place among them.
#ifndef KVFERRY_KERNELS_MODEL_CPU_LOOPS_H
#define KVFERRY_KERNELS_MODEL_CPU_LOOPS_H

#include <stdint.h>

#include "kernels/model/dtype.h"

#define INLINE static inline __attribute__((always_inline))
#define LOG2_E 1.44269504F

enum {
    LINE_BYTES = 64,
    MOST_LANES = 16,
    TILE_COLUMNS = 4,
    PANEL_TILES = 2,
    TRANSPOSED_ROWS = 4,
    PRODUCT_WIDTH_MULTIPLE = TILE_COLUMNS * MOST_LANES,
};

// Strides are in values, unless their names say otherwise.
struct float_rows {
    const float *values;
    size_t stride;
};

// Up to TILE_COLUMNS weights, which are rows of a matrix and columns of the output.
struct weight_tile {
    const char *values;
    uint32_t first_column;
    uint32_t count;
    const char *ahead; // memory to prefetch meanwhile, at an even pace; need not be mapped
};

// out[row][column] = start[row][column] + the dot product of in[row] and the column's weight
struct dot_products {
    struct float_rows in;
    struct float_rows start; // may be `out`, or NULL for zeros
    float *out;
    size_t out_stride;
    struct weight_tile tiles[PANEL_TILES];
    size_t weight_stride_bytes;
    size_t ahead_bytes; // for each tile
    enum dtype dtype;   // of the weights
    uint32_t row_count;
    uint32_t depth; // a multiple of 8
};

// out = left * right, where `out` is dense
struct product {
    struct float_rows left;
    const char *const *right; // where each row begins
    enum dtype dtype;         // of `right`
    float *out;
    uint32_t row_count;
    uint32_t depth;
    uint32_t width; // a multiple of PRODUCT_WIDTH_MULTIPLE
};

struct cpu_loops {
    const char *name;   // of the instruction set
    uint32_t tile_rows; // this many rows share one reading of the weights

    void (*dot)(const struct dot_products *job);
    void (*multiply)(const struct product *job);

    // `count` is a multiple of 8.
    void (*widen)(enum dtype dtype, const void *from, size_t count, float *to);

    // to[column][row] = rows[row][column], for TRANSPOSED_ROWS rows of a multiple of 8 columns
    void (*transpose)(enum dtype dtype, const char *const *rows, size_t column_count, float *to,
                      size_t to_stride);

    // sums = sums * keep + addends * take, for a multiple of MOST_LANES
    void (*blend)(float *sums, float keep, const float *addends, float take, size_t count);

    // Passes over NaN, and gives -INFINITY if there is nothing else.
    float (*largest)(const float *values, size_t count);

    // out = 2 ^ ((values - largest) * scale), which may be in place. Returns their sum.
    float (*exponentiate)(const float *values, size_t count, float largest, float scale,
                          float *out);

    // out = (weights + offset) * values / rms(values), which may be in place
    void (*norm)(const float *values, const float *weights, float offset, size_t count,
                 float epsilon, float *out);

    // out = silu(gates) * ups, or gelu(gates) * ups
    void (*gate)(bool is_gelu, const float *gates, const float *ups, size_t count, float *out);
};

// The loops that this processor can run, fastest first. Past the last it returns NULL.
const struct cpu_loops *cpu_loops(size_t index);

// loops.c, compiled once for each instruction set.
extern const struct cpu_loops cpu_loops_avx512;
extern const struct cpu_loops cpu_loops_avx2;
extern const struct cpu_loops cpu_loops_portable;

#endif
