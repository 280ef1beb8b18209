// Attention to random entries of any kind, against the reference.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_ATTENTION_H
#define KVFERRY_TESTS_SUPPORT_MODEL_ATTENTION_H

#include "tests/support/model_scene.h"

// A scene with queries, and with entries in the blocks that its rows see. All else is NaN.
struct attention {
    struct scene scene;
    struct values qkv;
    const uint8_t *stored; // a host copy of the pages
    const float *entries;  // what they stand for, by `entry_number`
};

struct attention make_attention(const struct trial *trial);

struct values blank_outputs(const struct scene *scene);
struct values run_attend(const struct scene *scene, struct values qkv);

// Compares the rows of these sequences with the reference. Where that would take billions of
// operations it takes a random sample of their heads, and the others must only be finite.
void expect_attention(const struct attention *attention, struct values out, uint32_t first_sequence,
                      uint32_t sequence_count);

// All of the above, on each device.
void check_trials(const struct trial *trials, size_t count);

// Each with entries in the dtype, and then in fp8.
void check_both_formats(const struct trial *trials, size_t count);

// Too large for the CPU, where the test is skipped.
void check_gpu_trials(const struct trial *trials, size_t count);

// A sequence's first row gives back its own value, and so shows how each E4M3 code is read.
void check_every_fp8_code(struct attention_shape shape, uint32_t row_count);

#endif
