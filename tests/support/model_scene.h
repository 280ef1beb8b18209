// Trials of attention and of its writers: a shape and a batch, set up on the device of model_rig.h.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_SCENE_H
#define KVFERRY_TESTS_SUPPORT_MODEL_SCENE_H

#include "tests/support/model_batch.h"

// A test that goes on after a trial fails, so that one run names every shape that is wrong.
#define TRIAL_TEST(function)                                                                       \
    {                                                                                              \
#function, run_trial_test, NULL, end_model_test, &(CMUnitTestFunction)                     \
        {                                                                                          \
            function                                                                               \
        }                                                                                          \
    }

void run_trial_test(void **state);
__attribute__((format(printf, 2, 3))) void fail_trial(const char *name, const char *format, ...);

enum {
    MAX_CHUNKS = 8,
    PADDING = 0, // tokens
};

struct trial {
    struct attention_shape shape;   // a scale of 0 stands for the usual one
    uint32_t chunks[MAX_CHUNKS][2]; // rows and tokens, of a sequence each
    uint32_t copies;                // of each chunk, if more than one; each is a little shorter
};

#define PLAIN(heads, kv_heads, dim, block, window)                                                 \
    .shape = {heads, kv_heads, dim, block, .window_tokens = (window)}
#define FP8(heads, kv_heads, dim, block, window)                                                   \
    .shape = {heads, kv_heads, dim, block, .window_tokens = (window), .is_fp8 = true}
#define LATENT(heads, latent, rope, block)                                                         \
    .shape = {heads, 1, (latent) + (rope), block, .latent_dim = (latent)}

struct scene {
    struct paging paging;
    struct test_batch batch;
    const struct chunk *chunks; // number i is of sequence i
    const char *name;
};

struct device_params trial_params(const struct trial *trial);
struct scene make_scene(const struct trial *trial);

const char *name_shape(const struct attention_shape *shape);

// Of what attention takes as `qkv`.
uint32_t query_row_width(const struct attention_shape *shape);

// For each of the batch's rows, `dim` / 2 cosines and then their sines.
struct values random_angles(const struct scene *scene, uint32_t dim);

#endif
