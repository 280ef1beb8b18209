// The bytes of entries by the words of kernels/model/attention.h, in a host copy of the pages.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_ENTRIES_H
#define KVFERRY_TESTS_SUPPORT_MODEL_ENTRIES_H

#include "tests/support/model_scene.h"

// A run of an entry's values that share a format, and with fp8 a scale.
struct entry_part {
    uint8_t *bytes;
    uint32_t first; // among the entry's values
    uint32_t count;
    enum dtype dtype; // of the values, or if there is a scale, of that
    uint8_t *scale;
};

struct entry {
    struct entry_part parts[MAX_LATENT_DIM / FP8_GROUP + 1];
    uint32_t part_count;
    uint8_t *zeros; // that pad the scales of a latent
    uint32_t zero_count;
};

// A key and a value, or a latent and its RoPE part.
uint32_t entry_value_count(const struct attention_shape *shape);

// `number` is from `entry_number`.
struct entry find_entry(const struct attention_shape *shape, uint8_t *pages, size_t number);

// Gives the entry random content, and tells what that stands for.
void fill_entry(const struct attention_shape *shape, uint8_t *pages, size_t number, float *values);

// Values to store: every E4M3 number, the ties between them and their neighbours among the device's
// activations; so again at huge and tiny scales; and zeros. Each `run` of them has one scale.
const float *hard_fp8_values(uint32_t run, uint32_t *run_count);

struct expected_entry {
    double values[MAX_KEY_DIM];
    uint32_t first_exact; // the values from here to `end_exact` come of no arithmetic
    uint32_t end_exact;
};

// Checks what a writer stored for this row, and then poisons it.
void take_entry(const struct scene *scene, uint8_t *pages, uint32_t sequence, size_t row,
                uint32_t kv_head, const struct expected_entry *expected);

// Once every entry has been taken.
void expect_only_poison(const struct scene *scene, const uint8_t *pages);

#endif
