// Seeded random traffic through the scheduler, over every kind of cache.
#include "tests/support/harness.h"
#include "tests/support/toy_engine.h"

enum {
    SEEDS = 1500
};

static struct toy toy;

static void submit_any(void)
{
    static const uint32_t stop_token = 0;
    bool may_be_long = toy.has_tiers && toy.params.block_count >= shape_least_blocks(&toy.shape) &&
                       toy_random(&toy, 3) == 0;
    uint32_t most = MIN(TOY_MAX_TOKENS, may_be_long ? UINT32_MAX : toy.scheduler.resident_tokens);
    struct job_params params = {.token_count = 1 + toy_random(&toy, most - 1)};
    params.max_tokens = 1 + toy_random(&toy, most - params.token_count);
    params.stop_tokens = &stop_token;
    params.stop_token_count = toy_random(&toy, 4) == 0;
    params.priority = toy_random(&toy, 4) == 0 ? (int32_t)toy_random(&toy, 3) - 1 : 0;
    params.cache_salt = toy_random(&toy, 4) == 0 ? "salt" : NULL;
    params.sampling.presence_penalty = toy_random(&toy, 16) == 0;
    params.handoff.role = toy_random(&toy, 4) == 0 ? HANDOFF_TAKE : HANDOFF_NONE;
    struct toy_job *job = toy_submit(&toy, toy_random(&toy, 3), params);
    job->sequence.is_held = toy_random(&toy, 4) == 0;
}

static void choose_tables(void)
{
    bool has_windows = toy_random(&toy, 2);
    toy.shape.table_count = has_windows ? 1 + toy_random(&toy, TOY_MAX_TABLES) : 1;
    for (uint32_t i = 0; has_windows && i < toy.shape.table_count; i++) {
        toy.shape.window_tokens[i] = toy_random(&toy, 3) == 0 ? 0 : 2 + toy_random(&toy, 20);
    }
}

static void run_traffic(uint64_t seed, bool *was_aborted_in)
{
    toy = (struct toy){.seed = seed};
    choose_tables();
    toy.params.block_count = 2 * toy.shape.table_count + toy_random(&toy, 40);
    toy.params.max_sequences = 1 + toy_random(&toy, 8);
    toy.params.max_rows = toy.params.max_sequences + toy_random(&toy, 30);
    toy.params.max_long_rows = 1 + toy_random(&toy, toy.params.max_rows);
    toy.params.max_drafts = toy_random(&toy, 3) == 0 ? 1 + toy_random(&toy, 6) : 0;
    toy.params.max_recomputes = 1 + toy_random(&toy, 2);
    toy.has_tiers = toy_random(&toy, 4) > 0;
    toy.plans_ahead = toy_random(&toy, 3) > 0;
    toy.failure_percent = toy_random(&toy, 30);
    toy.delay_percent = toy_random(&toy, 90);
    toy.overlap_percent = toy_random(&toy, 90);
    toy.loss_percent = toy_random(&toy, 10);
    toy_open(&toy);
    while (toy.job_count < TOY_MAX_JOBS / 2) {
        if (toy_random(&toy, 4) == 0) {
            submit_any();
        }
        struct toy_job *job = &toy.jobs[toy_random(&toy, 4 * TOY_MAX_JOBS) % TOY_MAX_JOBS];
        if (job < toy.jobs + toy.job_count && !job->is_forgotten && toy_random(&toy, 4) == 0) {
            was_aborted_in[job->sequence.state] = true;
            scheduler_abort(&toy.scheduler, &job->sequence, FINISH_ABORT);
        }
        toy.scheduler.long_yields = toy_random(&toy, 2);
        toy_round(&toy);
    }
    toy_run_until_idle(&toy);
    toy_close(&toy);
}

static void any_traffic_gets_the_right_answers_and_leaves_no_block(void **state)
{
    struct scheduler_counts sum = {0};
    uint64_t ahead_count = 0;
    uint64_t void_count = 0;
    uint64_t back_count = 0;
    bool was_aborted_in[SEQUENCE_ENDED + 1] = {false};
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        run_traffic(seed, was_aborted_in);
        sum.preemptions += toy.scheduler.counts.preemptions;
        sum.resumed_tokens += toy.scheduler.counts.resumed_tokens;
        sum.accepted_tokens += toy.scheduler.counts.accepted_tokens;
        sum.drafted_tokens += toy.scheduler.counts.drafted_tokens;
        sum.overlapping_steps += toy.scheduler.counts.overlapping_steps;
        sum.streamed_tokens += toy.scheduler.counts.streamed_tokens;
        sum.lost_streams += toy.scheduler.counts.lost_streams;
        ahead_count += toy.ahead_count;
        void_count += toy.void_count;
        back_count += toy.back_count;
    }
    assert_true(sum.preemptions > SEEDS && sum.resumed_tokens > SEEDS && ahead_count > SEEDS);
    assert_in_range(void_count, SEEDS / 50, sum.overlapping_steps / 2);
    assert_true(sum.streamed_tokens > 100 * SEEDS && sum.lost_streams > SEEDS / 10);
    assert_true(back_count > SEEDS / 2);
    assert_in_range(sum.accepted_tokens, SEEDS, sum.drafted_tokens - SEEDS);
    for (size_t i = 0; i < COUNT_OF(was_aborted_in); i++) {
        assert_true(was_aborted_in[i]);
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_traffic_gets_the_right_answers_and_leaves_no_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
