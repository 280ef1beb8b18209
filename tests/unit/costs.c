// How much of a prefix to load, and the rates that decide it.
#include "engine/tiers/state.h"
#include "kvstore/core/rate.h"
#include "tests/support/harness.h"

// A token takes a millisecond.
static struct costs measured_costs(void)
{
    struct costs costs = {.token_work = 1};
    costs_note_prefill(&costs, 1000, NS_PER_SECOND);
    return costs;
}

static uint32_t first_to_load(struct costs costs, uint64_t fetch_ms, bool device_is_idle)
{
    return costs_first_to_load(
        &costs, (struct far_tokens){50, 1050, 100, fetch_ms * NS_PER_MS, device_is_idle});
}

static void an_idle_device_computes_the_front_until_both_end_together(void **state)
{
    assert_int_equal(first_to_load(measured_costs(), 3000, true), 800);
    assert_int_equal(first_to_load(measured_costs(), 800, true), 500);
    assert_int_equal(first_to_load(measured_costs(), 100000, true), 1050);
}

static void a_busy_device_computes_only_for_a_slower_tier(void **state)
{
    assert_int_equal(first_to_load(measured_costs(), 800, false), 50);
    assert_int_equal(first_to_load(measured_costs(), 3000, false), 800);
}

static void all_is_loaded_for_a_small_gain_or_an_unknown_rate(void **state)
{
    assert_int_equal(first_to_load(measured_costs(), 300, true), 50);
    assert_int_equal(first_to_load(measured_costs(), 0, true), 50);
    assert_int_equal(first_to_load((struct costs){.token_work = 1}, 100000, true), 50);
}

// RAM has all of a prefix but its last chunk.
static uint32_t passed_over_with_windows(uint32_t fetch_ms)
{
    struct cache_shape shape = {16, 256, .table_count = 1, .window_tokens = {256}};
    struct transfer transfer = {
        .sequence = &(struct sequence){.shape = &shape},
        .entry = &(struct tiers_entry){0},
        .costs = measured_costs(),
        .match = {.tokens = 10240,
                  .ram_tokens = 9984,
                  .ram_prefix_tokens = 9984,
                  .fetch_ms = fetch_ms},
    };
    lookups_choose_load(&transfer);
    assert_int_equal(transfer.move.first_token, transfer.passed_over_tokens);
    return transfer.passed_over_tokens;
}

static void with_windows_a_fetch_is_weighed_against_computing_the_whole_prefix(void **state)
{
    assert_int_equal(passed_over_with_windows(1000), 0);
    assert_int_equal(passed_over_with_windows(11000), 10240);
}

static void later_tokens_cost_more_and_only_prefills_are_timed(void **state)
{
    struct costs costs = {.token_work = 50, .pair_work = 1};
    struct work work = {.row_count = 100};
    struct schedule step = {.works = &work, .work_count = 1};
    costs_note_step(&costs, &step, 10000);
    step.overlapping = &(struct sequence){0};
    costs_note_step(&costs, &step, NS_PER_SECOND);
    step.overlapping = NULL;
    work.row_count = 1;
    costs_note_step(&costs, &step, NS_PER_SECOND);
    assert_int_equal(costs_compute_ns(&costs, 0, 100), 10000);
    assert_int_equal(costs_compute_ns(&costs, 100, 200), 20000);
}

static void a_rate_leaves_out_idle_time_and_recovers_from_a_stall(void **state)
{
    struct rate rate = {0};
    rate_begin(&rate, 0);
    rate_begin(&rate, 0);
    rate_end(&rate, MIB, NS_PER_MS);
    assert_int_equal(rate_bytes_per_second(&rate), 0);
    rate_end(&rate, 9 * MIB, 10 * NS_PER_MS);
    assert_in_range(rate_bytes_per_second(&rate), 999 * MIB, 1001 * MIB);

    uint64_t now_ns = 100 * NS_PER_SECOND;
    for (int i = 0; i < 30; i++, now_ns += 100 * NS_PER_SECOND) {
        rate_begin(&rate, now_ns);
        rate_end(&rate, 32 * MIB, now_ns + (i == 0 ? 10 * NS_PER_SECOND : 32 * NS_PER_MS));
        assert_true(i > 0 || rate_bytes_per_second(&rate) < 10 * MIB);
    }
    assert_in_range(rate_bytes_per_second(&rate), 990 * MIB, 1001 * MIB);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_device_computes_the_front_until_both_end_together),
        cmocka_unit_test(a_busy_device_computes_only_for_a_slower_tier),
        cmocka_unit_test(all_is_loaded_for_a_small_gain_or_an_unknown_rate),
        cmocka_unit_test(with_windows_a_fetch_is_weighed_against_computing_the_whole_prefix),
        cmocka_unit_test(later_tokens_cost_more_and_only_prefills_are_timed),
        cmocka_unit_test(a_rate_leaves_out_idle_time_and_recovers_from_a_stall),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
