// Attention to plain entries, against the reference.
#include "tests/support/model_attention.h"

#define SHAPE(heads, kv_heads, dim, block, window)                                                 \
    .shape = {heads, kv_heads, dim, block, .window_tokens = (window)}

static void decode_mixed_with_prefill_matches_for_every_group_size(void **state)
{
    static const uint32_t groups[] = {1, 3, 4, 7, 8, 16};
    for (size_t i = 0; i < 2 * COUNT_OF(groups); i++) {
        uint32_t group = groups[i / 2];
        uint32_t kv_heads = group < 4 ? 2 : 1;
        struct trial trial = {SHAPE(group * kv_heads, kv_heads, i % 2 ? 128 : 64, 16, 0),
                              {{1, 1}, {1, 70}, {1, PADDING}, {9, 9}, {1, 17}, {3, 66}}};
        check_trials(&trial, 1);
    }
}

static void every_head_size_and_block_size_matches(void **state)
{
    static const uint32_t dims[] = {8, 16, 24, 32, 40, 72, 80, 96, 112, 136, 192, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct trial trial = {SHAPE(4, 2, dims[i], 1U << i % 9, 0), {{1, 67}, {1, 2}, {5, 21}}};
        check_trials(&trial, 1);
    }
    for (uint32_t block = 1; block <= 256; block *= 4) {
        struct trial trial = {SHAPE(2, 1, block & 0x11 ? 128 : 64, block, 0), {{1, 257}, {3, 258}}};
        check_trials(&trial, 1);
    }
}

static void long_prefills_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(3, 1, 64, 16, 0), {{131, 131}}},
        {SHAPE(1, 1, 128, 32, 0), {{1, 64}, {70, 193}}},
        {SHAPE(7, 1, 16, 8, 0), {{30, 128}, {2, 2}, {33, 65}}},
        {SHAPE(104, 1, 8, 16, 0), {{1, 5}, {3, 70}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

static void windows_hide_older_tokens(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(2, 1, 64, 16, 1), {{1, 65}, {70, 70}}},
        {SHAPE(3, 1, 64, 4, 7), {{1, 6}, {1, 7}, {1, 8}, {1, 135}, {140, 200}}},
        {SHAPE(2, 2, 128, 16, 64), {{1, 64}, {1, 65}, {1, 128}, {10, 133}}},
        {SHAPE(2, 1, 24, 64, 100), {{1, 300}, {1, PADDING}, {60, 260}}},
        {SHAPE(4, 1, 64, 16, 700), {{1, 1500}}},
        {SHAPE(4, 2, 256, 16, 40), {{1, 500}, {1, 333}, {1, 39}, {7, 190}, {20, 150}}},
        {SHAPE(2, 1, 128, 1, 33), {{35, 290}, {2, 129}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

static void contexts_long_enough_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(4, 1, 128, 16, 0), {{1, 2049}}},
        {SHAPE(6, 2, 64, 32, 0), {{1, 1000}, {1, PADDING}, {1, 3}}},
        {SHAPE(2, 1, 16, 256, 0), {{1, 9001}, {4, 1027}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

// With this many heads a GPU has blocks enough, as it has in a long prefill.
static void batches_too_wide_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(70, 70, 128, 16, 0), {{40, 40}, {33, 140}}},
        {SHAPE(100, 100, 64, 16, 0),
         {{1, 1}, {1, 17}, {1, PADDING}, {1, 200}, {1, 2}, {1, 3}, {1, 64}, {1, 65}}},
    };
    check_trials(trials, COUNT_OF(trials));
}

// They lie so far apart that one key takes all the weight.
static void scores_whose_exponentials_overflow_match(void **state)
{
    static const struct trial trial = {.shape = {4, 1, 64, 16, 0, .scale = 16384},
                                       {{1, 400}, {5, 150}}};
    check_trials(&trial, 1);
}

static void drafts_of_every_length_match(void **state)
{
    for (uint32_t rows = 2; rows <= 17; rows++) {
        struct trial trial = {SHAPE(rows % 2 ? 4 : 3, 1, 64U << rows % 3, 16, 0),
                              {{1, 9}, {rows, 60 + rows}, {19 - rows, 20}}};
        check_trials(&trial, 1);
    }
}

static void on_a_gpu_large_batches_and_long_contexts_match(void **state)
{
    static const struct trial trials[] = {
        {SHAPE(16, 2, 128, 16, 0), {{1, 4096}}, .copies = 64},
        {SHAPE(8, 4, 256, 16, 0), {{1, 20001}, {1, PADDING}, {1, 300}}},
        {SHAPE(8, 4, 256, 16, 1024), {{1, 4096}, {1, 700}}, .copies = 16},
        {SHAPE(4, 1, 256, 32, 512), {{1, 3000}, {5, 3000}, {1100, 2500}}},
        {SHAPE(16, 8, 256, 16, 0), {{700, 1500}, {130, 130}}},
        {SHAPE(32, 8, 128, 16, 1000), {{1, 5000}, {600, 3000}}},
        {SHAPE(9, 3, 64, 16, 0), {{5, 6000}, {17, 3000}}, .copies = 3},
    };
    check_gpu_trials(trials, COUNT_OF(trials));
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(decode_mixed_with_prefill_matches_for_every_group_size),
        TRIAL_TEST(every_head_size_and_block_size_matches),
        TRIAL_TEST(long_prefills_match),
        TRIAL_TEST(windows_hide_older_tokens),
        TRIAL_TEST(contexts_long_enough_to_be_split_match),
        TRIAL_TEST(batches_too_wide_to_be_split_match),
        TRIAL_TEST(scores_whose_exponentials_overflow_match),
        TRIAL_TEST(drafts_of_every_length_match),
        TRIAL_TEST(on_a_gpu_large_batches_and_long_contexts_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
