// Every rule of a draw, by example and against the plain reference.
#include <math.h>
#include <string.h>

#include "tests/support/model_reference.h"
#include "tests/support/model_rig.h"

enum {
    SMALL = 7, // vocabulary
    MANY_DRAWS = 512,
};

static const struct logit_change no_changes[1];

static struct device_params params_for(uint32_t vocabulary_size, uint32_t draw_count)
{
    return (struct device_params){.vocabulary_size = vocabulary_size, .max_draws = draw_count};
}

// All from the same logits.
static const struct drawn *sample(const float *logits, const struct draw *draws, uint32_t count,
                                  const struct logit_change *changes, size_t change_count)
{
    size_t size = rig.params.vocabulary_size;
    float *rows = host_memory(count * size * sizeof *rows);
    for (size_t i = 0; i < count; i++) {
        memcpy(rows + i * size, logits, size * sizeof *rows);
    }
    struct drawn *drawn = poisoned_memory(count * sizeof *drawn);
    rig.ops->sample(rig.device, upload(rows, count * size * sizeof *rows),
                    upload(draws, count * sizeof *draws), count,
                    upload(changes, MAX(change_count, 1) * sizeof *changes), drawn);
    return download(drawn, count * sizeof *drawn);
}

// Adds how often each token wins MANY_DRAWS seeds.
static void count_wins(const float *logits, struct draw draw, const struct logit_change *changes,
                       uint32_t wins[SMALL])
{
    struct draw *draws = host_memory(MANY_DRAWS * sizeof *draws);
    for (size_t i = 0; i < MANY_DRAWS; i++, draw.seed++) {
        draws[i] = draw;
    }
    const struct drawn *drawn = sample(logits, draws, MANY_DRAWS, changes, draw.change_count);
    for (size_t i = 0; i < MANY_DRAWS; i++) {
        assert_in_range(drawn[i].token, 0, SMALL - 1);
        wins[drawn[i].token]++;
    }
}

struct example {
    const char *winners; // the tokens that win for some seed
    float logits[SMALL];
    struct draw draw;
    struct logit_change changes[2];
};

static void check_examples(const struct example *examples, size_t count)
{
    while (next_kind(params_for(SMALL, MANY_DRAWS))) {
        for (size_t i = 0; i < count; i++) {
            uint32_t wins[SMALL] = {0};
            count_wins(examples[i].logits, examples[i].draw, examples[i].changes, wins);
            char winners[SMALL + 1] = "";
            for (size_t token = 0; token < SMALL; token++) {
                winners[strlen(winners)] = wins[token] > 0 ? (char)('0' + token) : '\0';
            }
            if (strcmp(winners, examples[i].winners) != 0) {
                fail_msg("%s: example %zu drew the tokens %s, not %s", rig.facts.name, i, winners,
                         examples[i].winners);
            }
        }
    }
}

#define GREEDY .top_p = 1
#define WARM .temperature = 1, .top_p = 1

static void filters_keep_the_likeliest_and_their_ties(void **state)
{
    // The probabilities are 0.32, 0.19, 0.19, 0.12, 0.07, 0.07 and 0.04.
#define LOGITS                                                                                     \
    {                                                                                              \
        0, 1, -0.5F, 0.5F, -1, 0.5F, -0.5F                                                         \
    }
    static const struct example examples[] = {
        {"0123456", LOGITS, {WARM}, {{0}}},
        {"1", LOGITS, {GREEDY}, {{0}}},
        {"1", LOGITS, {WARM, .top_k = 1}, {{0}}},
        {"135", LOGITS, {WARM, .top_k = 2}, {{0}}},
        {"0135", LOGITS, {WARM, .top_k = 4}, {{0}}},
        {"0123456", LOGITS, {WARM, .top_k = 1000}, {{0}}},
        {"1", LOGITS, {.temperature = 1, .top_p = 1e-9F}, {{0}}},
        {"1", LOGITS, {.temperature = 1, .top_p = 0.3F}, {{0}}},
        {"135", LOGITS, {.temperature = 1, .top_p = 0.33F}, {{0}}},
        {"0135", LOGITS, {.temperature = 1, .top_p = 0.8F}, {{0}}},
        {"1", LOGITS, {.temperature = 0.5F, .top_p = 0.45F}, {{0}}},
        {"1", LOGITS, {.temperature = 1, .top_p = 0.4F, .top_k = 3}, {{0}}},
        {"0135", LOGITS, {WARM, .min_p = 0.3F}, {{0}}},
        {"135", LOGITS, {.temperature = 0.5F, .top_p = 1, .min_p = 0.3F}, {{0}}},
        {"135", LOGITS, {.temperature = 1, .top_p = 0.4F, .min_p = 0.5F}, {{0}}},
        {"25", {0, 0, 3, 0, 0, 3, 2.9F}, {WARM, .min_p = 1}, {{0}}},
        {"2", {0, 0, 3, 0, 0, 3, 2.9F}, {GREEDY}, {{0}}},
        {"13", {-1, -0.0F, -1, 0, -1, -1, -1}, {WARM, .top_k = 1}, {{0}}},
        {"1", {-1, -0.0F, -1, 0, -1, -1, -1}, {GREEDY}, {{0}}},
        {"4", {30, 31, 0, -30, 32, 0, 0}, {.temperature = 1e-6F, .top_p = 1}, {{0}}},
    };
    check_examples(examples, COUNT_OF(examples));
}

static void the_token_is_in_the_vocabulary_whatever_the_logits(void **state)
{
#define NONE (-INFINITY)
    static const struct example examples[] = {
        {"25", {NAN, NONE, -90, -NAN, NONE, -90, NAN}, {WARM}, {{0}}},
        {"25", {NAN, NONE, -90, -NAN, NONE, -90, NAN}, {WARM, .top_k = 4}, {{0}}},
        {"25", {NAN, NONE, -90, -NAN, NONE, -90, NAN}, {.temperature = 1, .top_p = 0.9F}, {{0}}},
        {"2", {NAN, NONE, -90, -NAN, NONE, -90, NAN}, {GREEDY}, {{0}}},
        {"0", {NAN, NAN, NAN, NAN, NAN, NAN, NAN}, {GREEDY}, {{0}}},
        {"0", {NAN, NONE, NAN, NONE, NAN, NONE, NAN}, {WARM, .wants_logprob = 1}, {{0}}},
        {"0", {NONE, NONE, NONE, NONE, NONE, NONE, NONE}, {.temperature = 1, .top_p = 0.5F}, {{0}}},
        {"3", {1, NAN, 2, INFINITY, 3, INFINITY, 4}, {WARM}, {{0}}},
    };
    check_examples(examples, COUNT_OF(examples));
}

static void changes_come_before_everything_else(void **state)
{
    static const struct example examples[] = {
        {"1", {4, 3}, {GREEDY, .change_count = 1}, {{0, 2, 0}}},
        {"1", {-2, -3, -9, -9, -9, -9, -9}, {GREEDY, .change_count = 1}, {{0, 2, 0}}},
        {"0", {4, 3}, {GREEDY, .change_count = 1}, {{0, 2, 1.5F}}},
        {"6", {4, 3}, {GREEDY, .change_count = 2}, {{6, 1, 3.5F}, {0, 1, -1}}},
        {"12456", {0}, {WARM, .change_count = 2}, {{3, 1, -INFINITY}, {0, 2, -INFINITY}}},
        {"12", {4, 3, 3, 2}, {WARM, .top_k = 1, .change_count = 1}, {{0, 1, -INFINITY}}},
        {"1", {NAN, 3}, {GREEDY, .change_count = 1}, {{0, 1, 100}}},
    };
    check_examples(examples, COUNT_OF(examples));
}

static void draws_follow_the_softmax(void **state)
{
    static const float logits[SMALL] = {0, 2, -1, 1, -3, 1.5F, 0.25F};
    const uint32_t draw_count = 16 * MANY_DRAWS;
    struct draw draw = {.temperature = 1.5F, .top_p = 1};
    double total = 0;
    for (size_t token = 0; token < SMALL; token++) {
        total += exp((double)logits[token] / draw.temperature);
    }
    while (next_kind(params_for(SMALL, MANY_DRAWS))) {
        uint32_t wins[SMALL] = {0};
        for (draw.seed = 0; draw.seed < draw_count; draw.seed += MANY_DRAWS) {
            count_wins(logits, draw, no_changes, wins);
        }
        double chi_squared = 0;
        for (size_t token = 0; token < SMALL; token++) {
            double expected = draw_count * exp((double)logits[token] / draw.temperature) / total;
            chi_squared += pow(wins[token] - expected, 2) / expected;
        }
        assert_true(chi_squared < 22.5); // as 999 in 1000 fair samples are
    }
}

static void check_logprobs(const struct ranked_token *logprobs, const struct draw *draw,
                           const struct drawn *drawn)
{
    const double tolerance = 2e-5;
    for (size_t place = 0; place < draw->top_count; place++) {
        assert_int_equal(drawn->top_tokens[place], logprobs[place].token);
        assert_true(fabs(drawn->top_logprobs[place] - logprobs[place].logit) < tolerance);
    }
    while (logprobs->token != drawn->token) {
        logprobs++;
    }
    assert_true(!draw->wants_logprob || fabs(drawn->logprob - logprobs->logit) < tolerance);
}

// Logits that are multiples of `step` tie often.
static void check_vocabulary(uint32_t size, float step, uint32_t seed_count)
{
    static const struct draw rules[] = {
        {GREEDY, .wants_logprob = 1, .top_count = MAX_TOP_LOGPROBS, .change_count = 3},
        {WARM, .wants_logprob = 1},
        {.temperature = 2, .top_p = 0.6F, .first_change = 1, .change_count = 2},
        {.temperature = 0.7F, .top_p = 0.9F, .top_k = 40, .min_p = 0.05F},
        {.temperature = 5, .top_p = 1, .top_k = 700, .wants_logprob = 1, .top_count = 3},
    };
    const struct logit_change changes[] = {
        {size / 2, 0.5F, 20}, {size - 1, 1.3F, 9}, {1, 1, -INFINITY}};
    uint32_t count = COUNT_OF(rules) * seed_count;
    float *logits = test_malloc(size * sizeof *logits);
    struct ranked_token *ranked = test_malloc(size * sizeof *ranked);
    struct draw *draws = test_malloc(count * sizeof *draws);
    uint32_t *expected = test_malloc(count * sizeof *expected);
    for (size_t i = 0; i < size; i++) {
        float logit = 5 * (random_value(1, i) + random_value(2, i) + random_value(3, i));
        logits[i] = i % 97 == 5 ? NAN : step * roundf(logit / step);
    }
    for (size_t rule = 0, i = 0; rule < COUNT_OF(rules); rule++) {
        size_t kept = reference_keep(logits, size, &rules[rule], changes, ranked);
        for (size_t end = i + seed_count; i < end; i++) {
            draws[i] = rules[rule];
            draws[i].seed = UINT64_MAX / (i + 1);
            expected[i] = reference_winner(ranked, kept, &draws[i]);
        }
    }
    reference_logprobs(logits, size, ranked);
    while (next_kind(params_for(size, count))) {
        const struct drawn *drawn = sample(logits, draws, count, changes, COUNT_OF(changes));
        for (size_t i = 0; i < count; i++) {
            assert_int_equal(drawn[i].token, expected[i]);
            check_logprobs(ranked, &draws[i], &drawn[i]);
        }
    }
    test_free(expected);
    test_free(draws);
    test_free(ranked);
    test_free(logits);
}

static void tokens_and_logprobs_match_the_reference(void **state)
{
    check_vocabulary(33, 0x1p-20F, 40);
    check_vocabulary(1003, 0.5F, 40);
    check_vocabulary(4099, 0x1p-20F, 20);
    check_vocabulary(151937, 0x1p-4F, 2);
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(filters_keep_the_likeliest_and_their_ties),
        MODEL_TEST(the_token_is_in_the_vocabulary_whatever_the_logits),
        MODEL_TEST(changes_come_before_everything_else),
        MODEL_TEST(draws_follow_the_softmax),
        MODEL_TEST(tokens_and_logprobs_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
