// Drives any `struct model_ops` through its table: CUDA's with the argument "gpu", and otherwise
// the CPU's with each instruction set that the processor has.
//
// Whatever these functions return is freed when the next device is opened, or the test ends.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_RIG_H
#define KVFERRY_TESTS_SUPPORT_MODEL_RIG_H

#include "base/util.h"
#include "kernels/model/ops.h"
#include "tests/support/harness.h"

#define MODEL_TEST(function) cmocka_unit_test_teardown(function, end_model_test)

struct rig {
    const struct model_ops *ops;
    struct device *device;
    struct device_params params;
    struct device_facts facts;
};

extern struct rig rig;

// In place of begin_tests.
void begin_model_tests(int count, char **arguments);
int end_model_test(void **state);

// `while (next_device(params))` visits each kind of device in each dtype, and `next_kind` visits
// each kind in the dtype of `params`. Fields left zero get defaults.
bool next_device(struct device_params params);
bool next_kind(struct device_params params);

// For costly trials: as `next_device` on a GPU, and on the CPU each kind once, the dtypes in turn.
bool next_sampled_device(struct device_params params);

// Replaces the device with a new one of the same kind and dtype.
void reopen_device(uint32_t thread_count);

// Zeros, of exactly this size, so that a sanitizer sees a read past the end.
void *host_memory(size_t size_bytes);

enum {
    POISON_BYTE = 0xff
};

// Every byte is POISON_BYTE, which is NaN in every dtype.
void *poisoned_memory(size_t size_bytes);
void upload_to(void *memory, const void *host, size_t size_bytes);
void *upload(const void *host, size_t size_bytes);
void *download(const void *memory, size_t size_bytes);

// Values on the device, followed by poison that must stay.
struct values {
    void *memory;
    enum dtype dtype;
    size_t count;
    const float *uploaded; // as rounded to the dtype
};

float round_to(enum dtype dtype, float value);
float random_value(uint64_t seed, uint64_t index); // between -1 and 1

struct values poisoned_values(enum dtype dtype, size_t count);
struct values upload_values(enum dtype dtype, const float *host, size_t count);
struct values random_activations(size_t count, float spread);
struct values blank_activations(size_t count);
float *download_values(struct values values);
uint8_t *download_stored(struct values values);

// One step of a 16-bit type. In float32 it is the sums that limit the precision.
double tolerance_of(enum dtype dtype);
double root_mean_square(const double *values, size_t count);

// To within the rounding of `dtype`, relative to each value and to the size of all of them.
void assert_close(const char *what, enum dtype dtype, const float *actual, const double *expected,
                  size_t count);

// Row by row.
void assert_values(const char *what, struct values values, const double *expected, size_t width);

struct test_weight {
    const struct weight *weight;
    const float *values; // dense, and as the device holds them
    uint32_t row_count;
    uint32_t column_count;
};

// A part with no `row_stride` is seeded. The others get random values at an odd address, with NaN
// between their rows. Both kinds follow `mean` and `spread`.
struct test_weight make_weight(const struct weight_part *parts, uint32_t part_count);
struct test_weight make_matrix(uint32_t row_count, uint32_t column_count);
struct test_weight make_vector(uint32_t count, float mean);

// The weights, with the device's `norm_offset` added to `values`.
struct test_weight make_norm(uint32_t count, float mean);

#endif
