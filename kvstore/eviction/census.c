#include "kvstore/eviction/census.h"

#include "base/util.h"

enum {
    FIRST_COHORT_USES = 16,
    // A cohort moves on by the age of its oldest, so its average member does so an eighth sooner.
    FIRST_STEP_AGE = FIRST_COHORT_USES * 7 / 8,
    COHORTS_OF_A_SIZE = 4, // counted back from now; older ones merge
};

// In first cohorts: 1, 1, 1, 1, 2, 2, 4, 4 and so on.
static uint64_t width_of(uint32_t step)
{
    return (uint64_t)1 << (step < 2 ? 0 : step / 2 - 1);
}

uint64_t age_of_step(uint32_t step)
{
    return FIRST_STEP_AGE * width_of(step) * (step < 2 ? step : 2 + step % 2);
}

uint32_t step_of_age(uint64_t age)
{
    uint64_t widths = age / FIRST_STEP_AGE;
    if (widths < 2) {
        return (uint32_t)widths;
    }
    uint32_t top_bit = 63 - (uint32_t)__builtin_clzll(widths);
    return MIN(2 * top_bit + (uint32_t)(widths >> (top_bit - 1) & 1), AGES - 1);
}

// Where the ticks have brought a use's cohort. Past the last step it is no longer counted.
static uint32_t step_of_cohort(uint64_t since, uint64_t now)
{
    uint32_t step = 0;
    uint64_t cohort = since / FIRST_COHORT_USES;
    uint64_t newest = now / FIRST_COHORT_USES;
    for (; newest - cohort >= COHORTS_OF_A_SIZE; cohort /= 2, newest /= 2) {
        step += 2;
    }
    return step + (uint32_t)(newest - cohort);
}

// Waiting is counted ahead to the end of the period, and taken back from those that leave early.
static void add_waiters(struct census *census, uint32_t kind, uint32_t step, double weight,
                        uint64_t now)
{
    census->waiters[kind][step] += weight;
    census->seen[kind].waiting[step] += weight * (double)(PERIOD_USES - now % PERIOD_USES);
}

void census_tick(struct census *census, uint64_t now)
{
    uint32_t moved_count = 0;
    while (moved_count < AGES && now % (FIRST_COHORT_USES * width_of(moved_count)) == 0) {
        moved_count++;
    }
    for (uint32_t step = moved_count; step-- > 0;) {
        for (uint32_t kind = 0; kind < KINDS; kind++) {
            double weight = census->waiters[kind][step];
            add_waiters(census, kind, step, -weight, now);
            if (step + 1 < AGES) {
                add_waiters(census, kind, step + 1, weight, now);
            }
        }
    }
}

void census_note_use(struct census *census, struct waiter waiter)
{
    add_waiters(census, waiter.kind, 0, waiter.weight, waiter.since);
}

void census_note_return(struct census *census, struct waiter waiter, uint64_t now)
{
    uint32_t step = step_of_cohort(waiter.since, now);
    if (step < AGES) {
        census->seen[waiter.kind].returns[step] += waiter.weight;
        add_waiters(census, waiter.kind, step, -waiter.weight, now);
    }
}

void census_start_period(struct census *census, double kept)
{
    for (uint32_t kind = 0; kind < KINDS; kind++) {
        struct evidence *seen = &census->seen[kind];
        for (uint32_t step = 0; step < AGES; step++) {
            seen->returns[step] *= kept;
            seen->waiting[step] *= kept;
            seen->waiting[step] += census->waiters[kind][step] * PERIOD_USES;
        }
    }
}
