// The scheduler, without a model. The toy engine checks every token and every block on the way.
#include "tests/support/harness.h"
#include "tests/support/toy_engine.h"

enum {
    NEVER = 100, // as a delay: the transfers hang
};

#define JOB(prompt, answer, ...)                                                                   \
    ((struct job_params){.token_count = (prompt), .max_tokens = (answer), __VA_ARGS__})

static struct toy toy;

static void start(uint32_t block_count, uint32_t max_sequences, uint32_t max_rows, bool has_tiers)
{
    toy = (struct toy){.params = {.block_count = block_count,
                                  .max_sequences = max_sequences,
                                  .max_rows = max_rows},
                       .has_tiers = has_tiers};
    toy_open(&toy);
}

static void finish(void)
{
    toy.delay_percent = 0;
    toy_run_until_idle(&toy);
    toy_close(&toy);
}

static struct toy_job *run_alone(uint32_t text, struct job_params params)
{
    struct toy_job *job = toy_submit(&toy, text, params);
    toy_run_until_idle(&toy);
    return job;
}

static void a_long_prompt_goes_in_chunks_beside_the_decodes(void **state)
{
    start(64, 4, 16, false);
    toy_submit(&toy, 0, JOB(3, 20));
    toy_round(&toy);
    toy_submit(&toy, 1, JOB(40, 5));
    static const uint32_t rows[] = {16, 16, 11, 2};
    static const uint32_t draws[] = {1, 1, 2, 2};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        const struct schedule *step = toy_round(&toy);
        assert_int_equal(step->row_count, rows[i]);
        assert_int_equal(step->draw_count, draws[i]);
    }
    finish();
}

static void a_prefix_is_shared_under_its_salt_and_evicted_from_its_end(void **state)
{
    start(12, 4, 64, false);
    run_alone(0, JOB(32, 1));
    assert_int_equal(run_alone(0, JOB(32, 1))->cached.device, 28);
    assert_int_equal(run_alone(0, JOB(35, 1))->cached.device, 32);
    assert_int_equal(run_alone(0, JOB(24, 1, .cache_salt = "x"))->cached.device, 0);
    assert_int_equal(run_alone(0, JOB(35, 1))->cached.device, 24);
    finish();
}

static void answers_to_one_prompt_compute_it_once(void **state)
{
    start(64, 4, 16, true);
    for (int i = 0; i < 3; i++) {
        toy_submit(&toy, 0, JOB(41, 1));
    }
    finish();
    assert_int_equal(toy.scheduler.counts.rows, 41 + 2);
}

static void others_pass_a_sequence_that_is_held(void **state)
{
    start(64, 1, 16, true);
    toy.scheduler.params.hooks.restore = NULL;
    toy.scheduler.params.hooks.save = NULL;
    toy.delay_percent = NEVER;
    struct toy_job *held = toy_submit(&toy, 0, JOB(9, 1));
    held->sequence.is_held = true;
    struct toy_job *other = toy_submit(&toy, 1, JOB(9, 1));
    for (int i = 0; i < 3; i++) {
        toy_round(&toy);
    }
    assert_true(other->is_forgotten);
    assert_int_equal(held->sequence.block_count, 0);
    finish();
}

static void lost_hand_offs_are_computed_a_few_at_a_time_beside_other_prompts(void **state)
{
    start(64, 8, 96, false);
    toy.scheduler.params.max_recomputes = 2;
    for (uint32_t text = 0; text < 5; text++) {
        toy_submit(&toy, text, JOB(10, 1, .handoff.role = HANDOFF_TAKE));
    }
    toy_submit(&toy, 5, JOB(TOY_BLOCK_TOKENS, 1, .handoff.role = HANDOFF_TAKE));
    toy_submit(&toy, 6, JOB(20, 1));
    static const uint32_t rows[] = {2 * 10 + TOY_BLOCK_TOKENS + 20, 2 * 10, 10};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        assert_int_equal(toy_round(&toy)->row_count, rows[i]);
    }
    finish();
}

static void run_by_priority(bool ignores_priority, const uint32_t *end_ranks)
{
    static const int32_t priorities[] = {5, 5, -1, 0, 0};
    start(64, 1, 16, false);
    toy.scheduler.params.ignores_priority = ignores_priority;
    for (uint32_t i = 0; i < COUNT_OF(priorities); i++) {
        toy_submit(&toy, i, JOB(6, 10, .priority = priorities[i]));
        toy_round(&toy);
    }
    finish();
    for (uint32_t i = 0; i < COUNT_OF(priorities); i++) {
        assert_int_equal(toy.jobs[i].end_rank, end_ranks[i]);
    }
}

static void the_lowest_priority_goes_first_and_then_the_oldest(void **state)
{
    run_by_priority(false, (uint32_t[]){3, 4, 0, 1, 2});
    assert_int_equal(toy.scheduler.counts.preemptions, 1);
    run_by_priority(true, (uint32_t[]){0, 1, 2, 3, 4});
    assert_int_equal(toy.scheduler.counts.preemptions, 0);
}

static void a_preempted_sequence_computes_nothing_twice(void **state)
{
    start(16, 2, 64, true);
    toy_submit(&toy, 0, JOB(10, 50));
    toy_submit(&toy, 1, JOB(10, 50));
    finish();
    assert_int_equal(toy.scheduler.counts.preemptions, 1);
    assert_true(toy.scheduler.counts.resumed_tokens > 0);
    assert_int_equal(toy.scheduler.counts.rows, 2 * 59);
}

static void nobody_is_preempted_for_blocks_that_are_on_their_way_back(void **state)
{
    start(12, 3, 64, true);
    toy.scheduler.params.hooks.restore = NULL;
    toy.delay_percent = NEVER;
    for (uint32_t i = 0; i < 3; i++) {
        toy_submit(&toy, i, JOB(11, 20));
    }
    for (int i = 0; i < 20; i++) {
        toy_round(&toy);
    }
    assert_int_equal(toy.scheduler.counts.preemptions, 1);
    finish();
}

static void others_run_while_a_sequence_waits_for_its_load(void **state)
{
    start(16, 4, 64, true);
    run_alone(0, JOB(30, 1));
    run_alone(1, JOB(60, 4));
    struct toy_job *running = toy_submit(&toy, 2, JOB(2, 5));
    toy_round(&toy);
    toy.delay_percent = NEVER;
    struct toy_job *loading = toy_submit(&toy, 0, JOB(30, 1));
    for (int i = 0; i < 4; i++) {
        toy_round(&toy);
    }
    assert_int_equal(running->finish, FINISH_LENGTH);
    assert_int_equal(loading->sequence.state, SEQUENCE_RESTORING);
    finish();
    assert_int_equal(loading->cached.ram, 29);
}

static void answers_to_one_prompt_load_it_once(void **state)
{
    start(24, 4, 64, true);
    run_alone(0, JOB(25, 1));
    run_alone(1, JOB(92, 4)); // takes all the blocks
    for (int i = 0; i < 3; i++) {
        toy_submit(&toy, 0, JOB(25, 1));
    }
    finish();
    assert_int_equal(toy.scheduler.counts.ram_tokens, 24);
    assert_int_equal(toy.scheduler.counts.device_tokens, 2 * 24);
}

static void an_abort_ends_at_once_and_frees_the_blocks_when_nothing_touches_them(void **state)
{
    start(16, 2, 8, true);
    toy.plans_ahead = true;
    struct toy_job *stepping = toy_submit(&toy, 0, JOB(20, 5));
    toy_round(&toy);
    toy.delay_percent = NEVER;
    struct toy_job *loading = toy_submit(&toy, 1, JOB(20, 5));
    struct toy_job *queued = toy_submit(&toy, 2, JOB(20, 5));
    toy_round(&toy);
    scheduler_abort_all(&toy.scheduler, FINISH_ABORT);
    assert_int_equal(toy.ended_count, 3);
    assert_true(queued->is_forgotten && !loading->is_forgotten && !stepping->is_forgotten);
    assert_int_equal(toy.scheduler.pool.free_count, 6);

    struct toy_job *starved = toy_submit(&toy, 3, JOB(40, 1));
    toy_round(&toy);
    assert_true(toy.scheduler.is_starved);
    finish();
    assert_int_equal(starved->finish, FINISH_LENGTH);
}

// A preempted sequence is computed again, and a step of that happens to end with its prompt.
static void a_block_that_is_being_saved_is_not_given_up_for_a_shared_one(void **state)
{
    start(16, 2, 6, true);
    toy.scheduler.params.hooks.restore = NULL;
    toy.delay_percent = NEVER;
    struct toy_job *resumed = toy_submit(&toy, 0, JOB(11, 2));
    resumed->sequence.prompt_count = 6;
    toy_round(&toy);
    assert_int_equal(resumed->sequence.transfer_count, 1);
    toy_submit(&toy, 0, JOB(9, 1, .priority = -1));
    toy_round(&toy);
    finish();
}

static void waiting_for_a_place_among_the_running_is_not_waiting_for_a_save(void **state)
{
    start(64, 1, 16, true);
    toy.scheduler.params.hooks.restore = NULL;
    toy.delay_percent = NEVER;
    for (uint32_t i = 0; i < 3; i++) {
        toy_submit(&toy, i, JOB(6, 1));
    }
    toy_round(&toy);
    toy_round(&toy);
    assert_int_equal(toy.scheduler.leaving_count, 2);
    assert_false(toy.scheduler.is_starved);
    finish();
}

static uint32_t hit_after_failed_saves(bool purges)
{
    start(16, 4, 64, true);
    toy.purges = purges;
    toy.failure_percent = 100;
    toy_submit(&toy, 0, JOB(40, 10));
    for (int round = 0; round < 4; round++) {
        toy_round(&toy);
    }
    toy.failure_percent = 0;
    toy_run_until_idle(&toy);
    run_alone(1, JOB(60, 4)); // takes all the blocks
    uint32_t hit = run_alone(0, JOB(40, 1))->cached.ram;
    finish();
    return hit;
}

static void what_could_not_be_saved_is_offered_again_unless_it_was_purged(void **state)
{
    assert_int_equal(hit_after_failed_saves(false), 39);
    assert_int_equal(hit_after_failed_saves(true), 0);
}

// One full table and three with a window of 6.
static void start_hybrid(uint32_t block_count, bool has_tiers)
{
    toy = (struct toy){.params = {.block_count = block_count, .max_sequences = 4, .max_rows = 8},
                       .shape = {.table_count = 4, .window_tokens = {6, 0, 6, 6}},
                       .has_tiers = has_tiers};
    toy_open(&toy);
}

static void blocks_behind_a_window_are_freed(void **state)
{
    start_hybrid(256, true);
    run_alone(0, JOB(80, 16));
    uint32_t window_chunk_and_step = 3 * TOY_CHUNK_TOKENS / TOY_BLOCK_TOKENS;
    assert_in_range(toy.most_used_blocks, 24, 24 + 3 * window_chunk_and_step);
    finish();
}

static void a_window_that_slides_puts_off_no_preemption(void **state)
{
    start_hybrid(256, false);
    toy.plans_ahead = true;
    toy.scheduler.params.max_sequences = 1;
    struct toy_job *slow = toy_submit(&toy, 0, JOB(90, 1));
    for (int i = 0; i < 3; i++) {
        toy_round(&toy);
    }
    toy_submit(&toy, 1, JOB(4, 1, .priority = -1));
    finish();
    assert_int_equal(slow->end_rank, 1);
}

static void a_device_hit_is_the_longest_prefix_that_every_table_serves(void **state)
{
    start_hybrid(36, false);
    run_alone(0, JOB(64, 1));
    assert_int_equal(run_alone(0, JOB(65, 1))->cached.device, 64);
    assert_int_equal(run_alone(0, JOB(21, 1))->cached.device, 0); // its windows have been reused
    finish();
    start_hybrid(256, false);
    run_alone(0, JOB(64, 1));
    assert_int_equal(run_alone(0, JOB(21, 1))->cached.device, 20);
    finish();
}

static void a_sliding_table_loads_only_its_window(void **state)
{
    start_hybrid(36, true);
    run_alone(0, JOB(64, 1));
    scheduler_close(&toy.scheduler);
    toy_open(&toy);
    assert_int_equal(run_alone(0, JOB(65, 1))->cached.ram, 64);
    assert_int_equal(toy.loaded_count, 64 + 3 * TOY_CHUNK_TOKENS);
    finish();
}

static void a_long_sequence_streams_only_what_the_pool_cannot_hold(void **state)
{
    start(12, 4, 8, true);
    struct toy_job *job = toy_submit(&toy, 0, JOB(88, 8));
    while (job->seen_count < 90) {
        toy_round(&toy);
    }
    assert_int_equal(job->sequence.far_count, 96 - 12 * TOY_BLOCK_TOKENS);
    finish();
    assert_int_equal(toy.scheduler.counts.rows, 95);
}

static void short_sequences_run_beside_a_long_one_and_pass_what_cannot(void **state)
{
    start(12, 4, 8, true);
    struct toy_job *first = toy_submit(&toy, 0, JOB(60, 36));
    struct toy_job *second = toy_submit(&toy, 1, JOB(60, 1));
    while (first->seen_count == 60) {
        toy_round(&toy);
    }
    toy_submit(&toy, 3, JOB(40, 1));
    struct toy_job *brief = toy_submit(&toy, 2, JOB(12, 4));
    finish();
    assert_true(brief->end_rank == 0 && first->end_rank == 1 && second->end_rank == 2);
    assert_int_equal(toy.scheduler.counts.preemptions, 0);
}

static void a_long_sequence_that_keeps_losing_its_keys_ends(void **state)
{
    start(12, 4, 8, true);
    toy.loss_percent = 100;
    assert_int_equal(run_alone(0, JOB(88, 8))->finish, FINISH_LOST);
    assert_int_equal(toy.scheduler.counts.lost_streams, 3);
    finish();
}

static void drafts_follow_the_latest_of_the_longest_matches(void **state)
{
    static const uint32_t tokens[] = {7, 1, 2, 3, 9, 8, 1, 2, 3, 4, 2, 3, 5, 1, 2, 3};
    static const struct {
        uint32_t prompt_count;
        uint32_t max_tokens;
        uint32_t draft_count;
        uint32_t drafts[3];
    } cases[] = {{16, 9, 3, {4, 2, 3}}, {16, 2, 1, {4}}, {12, 9, 3, {4, 2, 3}}, {7, 9, 0, {0}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct sequence sequence;
        struct job_params params =
            JOB(cases[i].prompt_count, cases[i].max_tokens, .tokens = tokens);
        assert_ok(sequence_init(
            &sequence, &params, NULL, 0,
            &(struct cache_shape){TOY_BLOCK_TOKENS, TOY_CHUNK_TOKENS, .table_count = 1}));
        assert_int_equal(sequence_draft(&sequence, 3), cases[i].draft_count);
        assert_memory_equal(sequence.tokens + cases[i].prompt_count, cases[i].drafts,
                            cases[i].draft_count * sizeof *tokens);
        sequence_free(&sequence);
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_prompt_goes_in_chunks_beside_the_decodes),
        cmocka_unit_test(a_prefix_is_shared_under_its_salt_and_evicted_from_its_end),
        cmocka_unit_test(answers_to_one_prompt_compute_it_once),
        cmocka_unit_test(others_pass_a_sequence_that_is_held),
        cmocka_unit_test(lost_hand_offs_are_computed_a_few_at_a_time_beside_other_prompts),
        cmocka_unit_test(the_lowest_priority_goes_first_and_then_the_oldest),
        cmocka_unit_test(a_preempted_sequence_computes_nothing_twice),
        cmocka_unit_test(nobody_is_preempted_for_blocks_that_are_on_their_way_back),
        cmocka_unit_test(others_run_while_a_sequence_waits_for_its_load),
        cmocka_unit_test(answers_to_one_prompt_load_it_once),
        cmocka_unit_test(an_abort_ends_at_once_and_frees_the_blocks_when_nothing_touches_them),
        cmocka_unit_test(a_block_that_is_being_saved_is_not_given_up_for_a_shared_one),
        cmocka_unit_test(waiting_for_a_place_among_the_running_is_not_waiting_for_a_save),
        cmocka_unit_test(what_could_not_be_saved_is_offered_again_unless_it_was_purged),
        cmocka_unit_test(blocks_behind_a_window_are_freed),
        cmocka_unit_test(a_window_that_slides_puts_off_no_preemption),
        cmocka_unit_test(a_device_hit_is_the_longest_prefix_that_every_table_serves),
        cmocka_unit_test(a_sliding_table_loads_only_its_window),
        cmocka_unit_test(a_long_sequence_streams_only_what_the_pool_cannot_hold),
        cmocka_unit_test(short_sequences_run_beside_a_long_one_and_pass_what_cannot),
        cmocka_unit_test(a_long_sequence_that_keeps_losing_its_keys_ends),
        cmocka_unit_test(drafts_follow_the_latest_of_the_longest_matches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
