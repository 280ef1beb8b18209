// Attention to plain entries, in the dtype and in fp8, against the reference.
#include "tests/support/model_attention.h"

static void decode_mixed_with_prefill_matches_for_every_group_size(void **state)
{
    static const uint32_t groups[] = {1, 3, 4, 7, 8, 16};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        uint32_t kv_heads = groups[i] < 4 ? 2 : 1;
        struct trial trial = {PLAIN(groups[i] * kv_heads, kv_heads, 64, 16, 0),
                              {{1, 1}, {1, 70}, {1, PADDING}, {9, 9}, {1, 17}, {3, 66}}};
        check_both_formats(&trial, 1);
        trial.shape.head_dim = 128;
        check_both_formats(&trial, 1);
        trial.shape.head_dim = 256;
        trial.shape.is_fp8 = true;
        check_trials(&trial, 1);
    }
}

static void every_head_size_and_block_size_matches(void **state)
{
    static const uint32_t dims[] = {8, 16, 24, 32, 40, 72, 80, 96, 112, 136, 192, 248, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct trial trial = {PLAIN(4, 2, dims[i], 1U << i % 9, 0), {{1, 67}, {1, 2}, {5, 21}}};
        check_both_formats(&trial, 1);
    }
    for (uint32_t i = 0; i < 9; i++) {
        struct trial trial = {PLAIN(2, 1, 64U << i % 3, 1U << i, 0), {{1, 257}, {3, 258}}};
        check_both_formats(&trial, 1);
    }
}

static void long_prefills_match(void **state)
{
    static const struct trial trials[] = {
        {PLAIN(3, 1, 64, 16, 0), {{131, 131}}},
        {PLAIN(1, 1, 128, 32, 0), {{1, 64}, {70, 193}}},
        {PLAIN(2, 1, 256, 16, 0), {{35, 100}}},
        {PLAIN(7, 1, 16, 8, 0), {{30, 128}, {2, 2}, {33, 65}}},
        {PLAIN(104, 1, 8, 16, 0), {{1, 5}, {3, 70}}},
    };
    check_both_formats(trials, COUNT_OF(trials));
}

static void windows_hide_older_tokens(void **state)
{
    static const struct trial trials[] = {
        {PLAIN(2, 1, 64, 16, 1), {{1, 65}, {70, 70}}},
        {PLAIN(3, 1, 64, 4, 7), {{1, 6}, {1, 7}, {1, 8}, {1, 135}, {140, 200}}},
        {PLAIN(2, 2, 128, 16, 64), {{1, 64}, {1, 65}, {1, 128}, {10, 133}}},
        {PLAIN(2, 1, 24, 64, 100), {{1, 300}, {1, PADDING}, {60, 260}}},
        {PLAIN(4, 1, 64, 16, 700), {{1, 1500}}},
        {PLAIN(4, 2, 256, 16, 40), {{1, 500}, {1, 333}, {1, 39}, {7, 190}, {20, 150}}},
        {PLAIN(2, 1, 128, 1, 33), {{35, 290}, {2, 129}}},
    };
    check_both_formats(trials, COUNT_OF(trials));
}

static void contexts_long_enough_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {PLAIN(4, 1, 128, 16, 0), {{1, 2049}}},
        {PLAIN(6, 2, 64, 32, 0), {{1, 1000}, {1, PADDING}, {1, 3}}},
        {PLAIN(2, 1, 16, 256, 0), {{1, 9001}, {4, 1027}}},
    };
    check_both_formats(trials, COUNT_OF(trials));
}

// With this many heads a GPU has blocks enough, as it has in a long prefill.
static void batches_too_wide_to_be_split_match(void **state)
{
    static const struct trial trials[] = {
        {PLAIN(70, 70, 128, 16, 0), {{40, 40}, {33, 140}}},
        {PLAIN(100, 100, 64, 16, 0),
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
        struct trial trial = {PLAIN(rows % 2 ? 4 : 3, 1, 64U << rows % 3, 16, 0),
                              {{1, 9}, {rows, 60 + rows}, {19 - rows, 20}}};
        check_both_formats(&trial, 1);
    }
}

static void every_fp8_code_is_read_right(void **state)
{
    static const uint32_t dims[] = {40, 64, 128, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        struct attention_shape shape = {4, 1, dims[i], 16, .is_fp8 = true};
        check_every_fp8_code(shape, 1);
        check_every_fp8_code(shape, 5);
    }
}

static void on_a_gpu_large_batches_and_long_contexts_match(void **state)
{
    static const struct trial trials[] = {
        {PLAIN(16, 2, 128, 16, 0), {{1, 4096}}, .copies = 64},
        {PLAIN(8, 4, 256, 16, 0), {{1, 20001}, {1, PADDING}, {1, 300}}},
        {PLAIN(8, 4, 256, 16, 1024), {{1, 4096}, {1, 700}}, .copies = 16},
        {PLAIN(4, 1, 256, 32, 512), {{1, 3000}, {5, 3000}, {1100, 2500}}},
        {PLAIN(16, 8, 256, 16, 0), {{700, 1500}, {130, 130}}},
        {PLAIN(32, 8, 128, 16, 1000), {{1, 5000}, {600, 3000}}},
        {PLAIN(9, 3, 64, 16, 0), {{5, 6000}, {17, 3000}}, .copies = 3},
    };
    check_gpu_trials(trials, COUNT_OF(trials));
}

static void on_a_gpu_fp8_matches_in_large_batches_and_long_contexts(void **state)
{
    static const struct trial trials[] = {
        {FP8(16, 2, 128, 16, 0), {{1, 4096}}, .copies = 64},
        {FP8(32, 8, 128, 16, 0), {{1, 20001}, {1, PADDING}, {1, 300}}},
        {FP8(100, 100, 64, 16, 0), {{1, 200}, {1, PADDING}, {1, 17}}, .copies = 4},
        {FP8(8, 4, 256, 16, 1024), {{1, 4096}, {1, 700}}, .copies = 16},
        {FP8(4, 1, 256, 32, 512), {{1, 3000}, {5, 3000}, {1100, 2500}}},
        {FP8(32, 8, 128, 16, 0), {{700, 1500}, {130, 130}}},
        {FP8(9, 3, 64, 16, 0), {{5, 6000}, {17, 3000}, {300, 1000}}, .copies = 2},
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
        TRIAL_TEST(every_fp8_code_is_read_right),
        TRIAL_TEST(on_a_gpu_large_batches_and_long_contexts_match),
        TRIAL_TEST(on_a_gpu_fp8_matches_in_large_batches_and_long_contexts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
