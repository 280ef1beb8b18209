#include "tests/support/model_entries.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "kernels/model/noise.h"
#include "tests/support/model_reference.h"

enum {
    FP8_SIGN = 0x80,
    LARGEST_CODE = 0x7e,
    USUAL_CODES = 40, // the largest, which most random values take
};

// A GPU may multiply by a reciprocal where the contract divides.
#define RECIPROCAL_ERROR 0x1p-22

uint32_t entry_value_count(const struct attention_shape *shape)
{
    return shape->latent_dim ? shape->head_dim : 2 * shape->head_dim;
}

static struct entry find_latent_entry(const struct attention_shape *shape, uint8_t *bytes)
{
    enum dtype dtype = rig.params.dtype;
    uint32_t dim = shape->latent_dim;
    uint32_t rope_dim = shape->head_dim - dim;
    if (!shape->is_fp8) {
        return (struct entry){{{bytes, 0, dim, dtype, NULL},
                               {bytes + dim * dtype_bytes(dtype), dim, rope_dim, dtype, NULL}},
                              .part_count = 2};
    }
    struct entry entry = {0};
    uint8_t *scale = bytes + dim;
    for (uint32_t first = 0; first < dim; first += FP8_GROUP, scale += sizeof(float)) {
        entry.parts[entry.part_count++] = (struct entry_part){
            bytes + first, first, MIN(FP8_GROUP, dim - first), DTYPE_FLOAT32, scale};
    }
    entry.zeros = scale;
    entry.zero_count = TILE_ALIGNMENT - entry.part_count * (uint32_t)sizeof(float);
    entry.parts[entry.part_count++] =
        (struct entry_part){scale + entry.zero_count, dim, rope_dim,
                            dtype == DTYPE_FLOAT16 ? DTYPE_FLOAT16 : DTYPE_BFLOAT16, NULL};
    return entry;
}

struct entry find_entry(const struct attention_shape *shape, uint8_t *pages, size_t number)
{
    enum dtype dtype = rig.params.dtype;
    size_t stride = entry_stride_bytes(shape, dtype);
    size_t place = number % shape->block_tokens;
    uint8_t *tile = pages + number / shape->block_tokens * tile_bytes(shape, dtype);
    if (shape->latent_dim) {
        return find_latent_entry(shape, tile + place * stride);
    }
    struct entry entry = {.part_count = 2};
    uint8_t *scales = tile + shape->block_tokens * stride + place * FP8_SCALES_BYTES;
    for (uint32_t i = 0; i < entry.part_count; i++) {
        entry.parts[i] =
            (struct entry_part){tile + place * stride + i * stride / 2, i * shape->head_dim,
                                shape->head_dim, shape->is_fp8 ? DTYPE_BFLOAT16 : dtype,
                                shape->is_fp8 ? scales + i * sizeof(uint16_t) : NULL};
    }
    return entry;
}

static void fill_fp8_part(const struct entry_part *part, size_t first_index, float *values)
{
    dtype_write(part->dtype, part->scale, 0,
                (1.25F + random_value(1, first_index) / 2) / FP8_LARGEST);
    float scale = dtype_read(part->dtype, part->scale, 0);
    for (size_t i = 0; i < part->count; i++) {
        uint64_t bits = noise_bits(0, first_index + i);
        uint32_t choice = (uint32_t)(bits >> 32);
        uint32_t below = bits % 8 == 0 ? choice % (LARGEST_CODE + 1) : choice % USUAL_CODES;
        part->bytes[i] = (uint8_t)((LARGEST_CODE - below) | (bits & FP8_SIGN));
        values[i] = (float)reference_fp8_value(part->bytes[i]) * scale;
    }
}

void fill_entry(const struct attention_shape *shape, uint8_t *pages, size_t number, float *values)
{
    struct entry entry = find_entry(shape, pages, number);
    for (const struct entry_part *part = entry.parts; part < entry.parts + entry.part_count;
         part++) {
        size_t first_index = number * entry_value_count(shape) + part->first;
        if (part->scale) {
            fill_fp8_part(part, first_index, values + part->first);
            continue;
        }
        for (size_t i = 0; i < part->count; i++) {
            dtype_write(part->dtype, part->bytes, i, random_value(0, first_index + i));
            values[part->first + i] = dtype_read(part->dtype, part->bytes, i);
        }
    }
    for (size_t i = 0; i < entry.zero_count; i++) {
        entry.zeros[i] = 0;
    }
}

// The activation that is `step` places from this positive one.
static float neighbour_of(float size, int step)
{
    enum dtype dtype = rig.facts.activation_dtype;
    uint32_t bits = 0;
    dtype_write(dtype, &bits, 0, size);
    bits += step;
    return dtype_read(dtype, &bits, 0);
}

static float hard_size(uint32_t index)
{
    uint8_t code = (uint8_t)(index / 4 % LARGEST_CODE);
    float size = (float)reference_fp8_value(code);
    float halfway = (size + (float)reference_fp8_value(code + 1)) / 2;
    return index % 4 == 3 ? size : neighbour_of(halfway, (int)(index % 4) - 1);
}

const float *hard_fp8_values(uint32_t run, uint32_t *run_count)
{
    static const float wide_factors[] = {1, 0x1p100F, 0x1p-28F, 0x1p-33F, 0x1p-100F, 0};
    static const float half_factors[] = {1, 0x1p7F, 0x1p-12F, 0x1p-28F, 0x1p-31F, 0};
    const float *factors =
        rig.facts.activation_dtype == DTYPE_FLOAT16 ? half_factors : wide_factors;
    uint32_t factor_runs = (uint32_t)divide_up(2 * 4 * LARGEST_CODE, run - 1);
    *run_count = factor_runs * COUNT_OF(wide_factors);
    float *values = host_memory(sizeof *values * run * *run_count);
    for (uint32_t number = 0; number < *run_count; number++) {
        uint32_t index = number % factor_runs * (run - 1);
        for (uint32_t i = 0; i < run; i++) {
            bool is_largest = i == number * 29 % run;
            float size = is_largest ? FP8_LARGEST : hard_size(index / 2);
            values[number * run + i] = (index % 2 ? -size : size) * factors[number / factor_runs];
            index += !is_largest;
        }
    }
    return values;
}

// A part of an entry, and what it should hold.
struct part_check {
    const char *name;
    const struct entry_part *part;
    const double *expected;
    double tolerance; // of the arithmetic before the values are stored
    double typical;
};

static double slack_at(const struct part_check *check, size_t i)
{
    return check->tolerance * (fabs(check->expected[i]) + check->typical);
}

static void check_plain_part(const struct part_check *check)
{
    enum dtype dtype = check->part->dtype;
    for (size_t i = 0; i < check->part->count; i++) {
        float stored = dtype_read(dtype, check->part->bytes, i);
        double expected = check->expected[i];
        if (!(stored >= round_to(dtype, (float)(expected - slack_at(check, i))) &&
              stored <= round_to(dtype, (float)(expected + slack_at(check, i))))) {
            fail_trial(check->name, "value %zu of the entry is %.9g, not %.9g",
                       check->part->first + i, stored, expected);
            return;
        }
    }
}

static double division_error(double scale)
{
    return gpu && frexp(scale, &(int){0}) != 0.5 ? RECIPROCAL_ERROR : 0;
}

static float scale_for(enum dtype dtype, double largest, int direction)
{
    double exact = fmax(largest, FP8_LEAST_SIZE) / FP8_LARGEST;
    float scale = (float)(exact * (1 + direction * division_error(exact)));
    int exponent = 0;
    float fraction = frexpf(scale, &exponent);
    return dtype == DTYPE_FLOAT32 ? scale : ldexpf(ceilf(fraction * 0x1p8F), exponent - 8);
}

static bool check_scale(const struct part_check *check, float scale)
{
    double least = 0;
    double most = 0;
    for (size_t i = 0; i < check->part->count; i++) {
        least = fmax(least, fabs(check->expected[i]) - slack_at(check, i));
        most = fmax(most, fabs(check->expected[i]) + slack_at(check, i));
    }
    float low = scale_for(check->part->dtype, least, -1);
    float high = scale_for(check->part->dtype, most, 1);
    bool fits = scale >= low && scale <= high;
    if (!fits) {
        fail_trial(check->name, "the scale of the values from %u on is %a, not from %a to %a",
                   check->part->first, scale, low, high);
    }
    return fits;
}

// In the order of the values, where -0 comes before 0.
static int rank_of(uint8_t code)
{
    return code & FP8_SIGN ? -1 - (code - FP8_SIGN) : code;
}

static void check_fp8_part(const struct part_check *check)
{
    float scale = dtype_read(check->part->dtype, check->part->scale, 0);
    if (!check_scale(check, scale)) {
        return;
    }
    for (size_t i = 0; i < check->part->count; i++) {
        double quotient = check->expected[i] / scale;
        double slack = slack_at(check, i) / scale + fabs(quotient) * division_error(scale);
        slack += check->tolerance > 0 ? FLT_MIN : 0; // arithmetic may give either zero
        uint8_t low = reference_fp8_code((float)(quotient - slack));
        uint8_t high = slack > 0 ? reference_fp8_code((float)(quotient + slack)) : low;
        uint8_t code = check->part->bytes[i];
        if (rank_of(code) < rank_of(low) || rank_of(code) > rank_of(high)) {
            fail_trial(check->name, "value %zu of the entry, %a over %a, is 0x%02x, not 0x%02x",
                       check->part->first + i, check->expected[i], scale, code,
                       reference_fp8_code((float)quotient));
            return;
        }
    }
}

static void take_part(const char *name, const struct entry_part *part,
                      const struct expected_entry *expected)
{
    ASSERT(part->bytes);
    bool is_exact = part->first >= expected->first_exact && part->first < expected->end_exact;
    const double *values = expected->values + part->first;
    double tolerance = is_exact ? 0 : tolerance_of(rig.facts.activation_dtype);
    struct part_check check = {name, part, values, tolerance,
                               root_mean_square(values, part->count)};
    if (part->scale) {
        check_fp8_part(&check);
        memset(part->scale, POISON_BYTE, dtype_bytes(part->dtype));
    } else {
        check_plain_part(&check);
    }
    memset(part->bytes, POISON_BYTE, part->count * (part->scale ? 1 : dtype_bytes(part->dtype)));
}

void take_entry(const struct scene *scene, uint8_t *pages, uint32_t sequence, size_t row,
                uint32_t kv_head, const struct expected_entry *expected)
{
    char name[256];
    snprintf(name, sizeof name, "%s, row %zu, KV head %u", scene->name, row, kv_head);
    uint32_t position = scene->batch.host.rows[row].position;
    struct entry entry = find_entry(&scene->paging.shape, pages,
                                    entry_number(&scene->paging, sequence, position, kv_head));
    for (size_t i = 0; i < entry.part_count; i++) {
        take_part(name, &entry.parts[i], expected);
    }
    for (size_t i = 0; i < entry.zero_count; i++) {
        if (entry.zeros[i] != 0) {
            fail_trial(name, "byte %zu after the scales is 0x%02x, not 0", i, entry.zeros[i]);
        }
        entry.zeros[i] = POISON_BYTE;
    }
}

void expect_only_poison(const struct scene *scene, const uint8_t *pages)
{
    size_t tile = tile_bytes(&scene->paging.shape, rig.params.dtype);
    size_t size_bytes = scene->paging.pages.count * dtype_bytes(scene->paging.pages.dtype);
    for (size_t i = 0; i < size_bytes; i++) {
        if (pages[i] != POISON_BYTE) {
            fail_trial(scene->name, "byte %zu of tile %zu was written, and is in no row's entry",
                       i % tile, i / tile);
            return;
        }
    }
}
