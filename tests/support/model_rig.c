#include "tests/support/model_rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/noise.h"

enum {
    GUARD_BYTES = 256,
    DTYPE_COUNT = DTYPE_FLOAT16 + 1,
};

struct rig rig;

static struct buffer host_allocations;
static size_t visits;
static size_t kind;
static uint64_t next_seed;

static void check_call(kvf_status status)
{
    if (status != KVF_OK) {
        fail_msg("%s: %s", rig.facts.name, rig.ops->last_error());
    }
}

void begin_model_tests(int count, char **arguments)
{
    begin_tests(count, arguments);
    rig.ops = model_ops_for_cpu();
    if (gpu && module_load("model_cuda", (const void **)&rig.ops) != KVF_OK) {
        print_error("%s\n", kvf_last_error());
        exit(EXIT_FAILURE);
    }
}

static void close_device(void)
{
    if (rig.device) {
        rig.ops->close(rig.device);
        rig.device = NULL;
    }
    void **allocations = (void **)host_allocations.data;
    for (size_t i = 0; i < BUFFER_COUNT(host_allocations, void *); i++) {
        free(allocations[i]);
    }
    buffer_free(&host_allocations);
}

int end_model_test(void **state)
{
    close_device();
    visits = 0;
    return 0;
}

void reopen_device(uint32_t thread_count)
{
    close_device();
    next_seed = 1;
    rig.params.thread_count = thread_count;
    check_call(gpu ? rig.ops->open(&rig.params, &rig.device)
                   : cpu_open_with(cpu_loops(kind), &rig.params, &rig.device));
    rig.ops->describe(rig.device, &rig.facts);
}

static uint32_t or_default(uint32_t value, uint32_t fallback)
{
    return value ? value : fallback;
}

static bool open_kind(size_t index, struct device_params params)
{
    if (gpu ? index > 0 : !cpu_loops(index)) {
        end_model_test(NULL);
        return false;
    }
    kind = index;
    rig.params = params;
    rig.params.max_rows = or_default(params.max_rows, 512);
    rig.params.max_draws = or_default(params.max_draws, 16);
    rig.params.max_width = or_default(params.max_width, 4096);
    rig.params.head_count = or_default(params.head_count, 4);
    rig.params.head_dim = or_default(params.head_dim, 64);
    rig.params.vocabulary_size = or_default(params.vocabulary_size, 101);
    reopen_device(or_default(params.thread_count, 3));
    return true;
}

bool next_device(struct device_params params)
{
    params.dtype = (enum dtype)(visits % DTYPE_COUNT);
    return open_kind(visits++ / DTYPE_COUNT, params);
}

bool next_kind(struct device_params params)
{
    return open_kind(visits++, params);
}

bool next_sampled_device(struct device_params params)
{
    static size_t trial_count;
    if (gpu) {
        return next_device(params);
    }
    trial_count += visits == 0;
    params.dtype = (enum dtype)((trial_count + visits) % DTYPE_COUNT);
    return next_kind(params);
}

void *host_memory(size_t size_bytes)
{
    void *memory = calloc(MAX(size_bytes, 1), 1);
    ASSERT(memory);
    BUFFER_PUSH(&host_allocations, memory);
    return memory;
}

static void *staging_memory(size_t size_bytes)
{
    void *memory = NULL;
    check_call(rig.ops->allocate_host(rig.device, size_bytes, &memory));
    return memory;
}

static void *upload_staged(const void *staged, size_t size_bytes)
{
    void *memory = NULL;
    check_call(rig.ops->allocate(rig.device, size_bytes, &memory));
    assert_int_equal((uintptr_t)memory % 256, 0);
    rig.ops->upload(rig.device, memory, staged, size_bytes);
    return memory;
}

void *poisoned_memory(size_t size_bytes)
{
    void *staged = staging_memory(size_bytes);
    memset(staged, POISON_BYTE, size_bytes);
    return upload_staged(staged, size_bytes);
}

void upload_to(void *memory, const void *host, size_t size_bytes)
{
    void *staged = staging_memory(size_bytes);
    memcpy(staged, host, size_bytes);
    rig.ops->upload(rig.device, memory, staged, size_bytes);
}

void *upload(const void *host, size_t size_bytes)
{
    void *staged = staging_memory(size_bytes);
    memcpy(staged, host, size_bytes);
    return upload_staged(staged, size_bytes);
}

void *download(const void *memory, size_t size_bytes)
{
    void *host = staging_memory(size_bytes);
    rig.ops->download(rig.device, host, memory, size_bytes);
    rig.ops->mark(rig.device, 0);
    check_call(rig.ops->wait(rig.device, 0));
    return host;
}

float round_to(enum dtype dtype, float value)
{
    float stored = 0;
    dtype_write(dtype, &stored, 0, value);
    return dtype_read(dtype, &stored, 0);
}

float random_value(uint64_t seed, uint64_t index)
{
    return 2 * noise_uniform(seed, index) - 1;
}

struct values poisoned_values(enum dtype dtype, size_t count)
{
    void *memory = poisoned_memory(count * dtype_bytes(dtype) + GUARD_BYTES);
    return (struct values){memory, dtype, count, NULL};
}

struct values upload_values(enum dtype dtype, const float *host, size_t count)
{
    size_t size_bytes = count * dtype_bytes(dtype) + GUARD_BYTES;
    void *staged = staging_memory(size_bytes);
    memset(staged, POISON_BYTE, size_bytes);
    float *rounded = host_memory(count * sizeof *rounded);
    for (size_t i = 0; i < count; i++) {
        dtype_write(dtype, staged, i, host[i]);
        rounded[i] = dtype_read(dtype, staged, i);
    }
    return (struct values){upload_staged(staged, size_bytes), dtype, count, rounded};
}

struct values random_activations(size_t count, float spread)
{
    uint64_t seed = next_seed++;
    float *host = host_memory(count * sizeof *host);
    for (size_t i = 0; i < count; i++) {
        host[i] = spread * random_value(seed, i);
    }
    return upload_values(rig.facts.activation_dtype, host, count);
}

struct values blank_activations(size_t count)
{
    return poisoned_values(rig.facts.activation_dtype, count);
}

uint8_t *download_stored(struct values values)
{
    size_t size_bytes = values.count * dtype_bytes(values.dtype);
    uint8_t *stored = download(values.memory, size_bytes + GUARD_BYTES);
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        assert_int_equal(stored[size_bytes + i], POISON_BYTE);
    }
    return stored;
}

float *download_values(struct values values)
{
    const uint8_t *stored = download_stored(values);
    float *host = host_memory(values.count * sizeof *host);
    for (size_t i = 0; i < values.count; i++) {
        host[i] = dtype_read(values.dtype, stored, i);
    }
    return host;
}

double tolerance_of(enum dtype dtype)
{
    static const double tolerances[] = {
        [DTYPE_FLOAT32] = 1e-5, [DTYPE_BFLOAT16] = 0x1p-7, [DTYPE_FLOAT16] = 0x1p-10};
    return tolerances[dtype];
}

double root_mean_square(const double *values, size_t count)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    return sqrt(squares / (double)count);
}

void assert_close(const char *what, enum dtype dtype, const float *actual, const double *expected,
                  size_t count)
{
    double tolerance = tolerance_of(dtype);
    double typical = root_mean_square(expected, count);
    for (size_t i = 0; i < count; i++) {
        if (!(fabs(actual[i] - expected[i]) <= tolerance * (fabs(expected[i]) + typical))) {
            fail_msg("%s, %s: %s: value %zu of %zu is %.9g, not %.9g", rig.facts.name,
                     dtype_name(rig.params.dtype), what, i, count, actual[i], expected[i]);
        }
    }
}

void assert_values(const char *what, struct values values, const double *expected, size_t width)
{
    const float *actual = download_values(values);
    for (size_t i = 0; i < values.count; i += width) {
        char place[256];
        snprintf(place, sizeof place, "%s, row %zu", what, i / width);
        assert_close(place, values.dtype, actual + i, expected + i, width);
    }
}

static void fill_part(struct weight_part *part, float *values)
{
    size_t value_bytes = dtype_bytes(part->dtype);
    char *stored = NULL;
    if (part->row_stride > 0) {
        size_t size_bytes =
            1 + ((part->row_count - 1) * part->row_stride + part->column_count) * value_bytes;
        stored = host_memory(size_bytes);
        memset(stored++, POISON_BYTE, size_bytes);
    } else {
        part->row_stride = part->column_count;
    }
    part->host_values = stored;
    part->seed = next_seed++;
    for (size_t row = 0, i = 0; row < part->row_count; row++) {
        for (size_t column = 0; column < part->column_count; column++, i++) {
            float value = part->mean + part->spread * random_value(part->seed, i);
            values[i] = round_to(rig.facts.activation_dtype, round_to(part->dtype, value));
            if (stored) {
                dtype_write(part->dtype, stored, row * part->row_stride + column, value);
            }
        }
    }
}

struct test_weight make_weight(const struct weight_part *parts, uint32_t part_count)
{
    struct test_weight made = {.column_count = parts->column_count};
    for (uint32_t i = 0; i < part_count; i++) {
        made.row_count += parts[i].row_count;
    }
    float *values = host_memory(sizeof *values * made.row_count * made.column_count);
    made.values = values;
    struct weight_part filled[MAX_WEIGHT_PARTS];
    for (uint32_t i = 0; i < part_count; i++) {
        filled[i] = parts[i];
        fill_part(&filled[i], values);
        values += parts[i].row_count * made.column_count;
    }
    check_call(rig.ops->weight_create(rig.device, filled, part_count, &made.weight));
    return made;
}

struct test_weight make_matrix(uint32_t row_count, uint32_t column_count)
{
    return make_weight(&(struct weight_part){NULL, rig.params.dtype, row_count, column_count,
                                             column_count,
                                             .spread = 2 / sqrtf((float)column_count)},
                       1);
}

struct test_weight make_vector(uint32_t count, float mean)
{
    return make_weight(
        &(struct weight_part){NULL, rig.params.dtype, count, 1, 1, .mean = mean, .spread = 0.5F},
        1);
}

struct test_weight make_norm(uint32_t count, float mean)
{
    struct test_weight norm = make_vector(count, mean - rig.params.norm_offset);
    float *gains = host_memory(count * sizeof *gains);
    for (size_t i = 0; i < count; i++) {
        gains[i] = norm.values[i] + rig.params.norm_offset;
    }
    norm.values = gains;
    return norm;
}
