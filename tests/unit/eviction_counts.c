// What the policy counts without a record for each chunk, against models that keep one.
#include <string.h>

#include "kvstore/eviction/census.h"
#include "kvstore/eviction/recency.h"
#include "tests/support/oracle.h"

enum {
    KEYS = 3000,
    USES = 64 * PERIOD_USES,
    KINDS_USED = 3,
};

// Low keys come back soon, and high ones after long.
static uint32_t key_at(uint64_t now)
{
    return (uint32_t)(mix_bits(now) % (1 + (KEYS - 1) / (1U << mix_bits(~now) % 10)));
}

static void a_key_lies_as_deep_as_others_have_been_used_since(void **state)
{
    static struct recency recency;
    static uint64_t times[KEYS];
    for (uint64_t now = 1; now < USES / 4; now++) {
        uint32_t key = key_at(now);
        uint64_t age = now - times[key];
        recency_note_use(&recency, now);
        if (times[key] != 0) {
            uint64_t depth = 0;
            for (uint32_t other = 0; other < KEYS; other++) {
                depth += times[other] > times[key];
            }
            uint64_t slack = age < RECENCY_SLOTS ? 0 : 4 * age / (RECENCY_SLOTS - 1);
            assert_in_range(recency_note_return(&recency, times[key], now),
                            depth - MIN(depth, slack), depth + slack);
        }
        times[key] = now;
    }
}

struct totals {
    double returns;
    double waiting;
    double waiters;
};

static void assert_totals(const struct census *census, uint32_t kind, struct totals expected)
{
    struct totals found = {0};
    for (uint32_t step = 0; step < AGES; step++) {
        assert_true(census->waiters[kind][step] >= 0 && census->seen[kind].waiting[step] >= 0);
        found.returns += census->seen[kind].returns[step];
        found.waiting += census->seen[kind].waiting[step];
        found.waiters += census->waiters[kind][step];
    }
    assert_memory_equal(&found, &expected, sizeof found);
}

static void the_census_loses_no_waiter_and_no_tick(void **state)
{
    static struct census census;
    static struct waiter waiters[KEYS];
    struct totals totals[KINDS_USED] = {0};
    for (uint64_t now = 1; now <= USES; now++) {
        for (uint32_t kind = 0; kind < KINDS_USED; kind++) {
            totals[kind].waiting += totals[kind].waiters;
        }
        if (now % PERIOD_USES == 0) {
            for (uint32_t kind = 0; kind < KINDS_USED; kind++) {
                assert_totals(&census, kind, totals[kind]);
            }
            census_start_period(&census, 1);
        }
        census_tick(&census, now);
        struct waiter *waiter = &waiters[key_at(now)];
        if (waiter->since != 0) {
            census_note_return(&census, *waiter, now);
            totals[waiter->kind].returns += waiter->weight;
            totals[waiter->kind].waiters -= waiter->weight;
        }
        *waiter = (struct waiter){now, (uint32_t)(now % KINDS_USED), 1.0 / (1 << now % 4)};
        census_note_use(&census, *waiter);
        totals[waiter->kind].waiters += waiter->weight;
    }
}

static void a_return_is_counted_at_about_its_age(void **state)
{
    static struct census census;
    for (uint64_t age = 1; age < USES; age = age * 3 + 1) {
        memset(&census, 0, sizeof census);
        census_note_return(&census, (struct waiter){.since = 77 * age, .weight = 1}, 78 * age);
        uint32_t step = 0;
        while (step < AGES && census.seen[0].returns[step] == 0) {
            step++;
        }
        assert_in_range(step + 1, step_of_age(age), step_of_age(age) + 2);
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_lies_as_deep_as_others_have_been_used_since),
        cmocka_unit_test(the_census_loses_no_waiter_and_no_tick),
        cmocka_unit_test(a_return_is_counted_at_about_its_age),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
