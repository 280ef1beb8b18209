#include "kvstore/eviction/reuse.h"

#include <string.h>

#include "base/util.h"

kvf_status reuse_open(struct reuse *reuse, bool learns)
{
    memset(reuse, 0, sizeof *reuse);
    reuse->learns = learns;
    forecast_revise(&reuse->forecast, reuse->census.seen);
    return history_open(&reuse->history);
}

void reuse_close(struct reuse *reuse)
{
    history_close(&reuse->history);
}

static void tick(struct reuse *reuse)
{
    if (reuse->now % PERIOD_USES == 0) {
        forecast_revise(&reuse->forecast, reuse->census.seen);
        // Evidence lasts about as long as the history does.
        double remembered = (double)reuse->history.set_count * HISTORY_WAYS;
        census_start_period(&reuse->census, 1 - PERIOD_USES / remembered);
    }
    census_tick(&reuse->census, reuse->now);
    recency_note_use(&reuse->recency, reuse->now);
    history_sweep(&reuse->history, reuse->now);
}

static struct waiter waiter_of(struct past_use use, uint64_t now)
{
    return (struct waiter){now - past_use_age(use, now), use.kind, 1.0 / (1 << use.halvings)};
}

static struct noted_use note_return(struct reuse *reuse, struct past_use past, struct usage parent)
{
    uint64_t now = reuse->now;
    struct waiter waiter = waiter_of(past, now);
    census_note_return(&reuse->census, waiter, now);
    struct usage usage = usage_of_reused(now, past.use_count + 1, now - waiter.since, parent);
    // The chunks before it in its run have just been used, but cannot have pushed it out.
    uint32_t depth = recency_note_return(&reuse->recency, waiter.since, now);
    return (struct noted_use){usage, depth - MIN(depth, usage.run_length - 1U)};
}

struct noted_use reuse_note(struct reuse *reuse, uint64_t hash, struct usage parent,
                            uint64_t chunk_count)
{
    uint64_t now = ++reuse->now;
    if (!reuse->learns) {
        return (struct noted_use){usage_of_new(now, (struct usage){0}), DEPTH_UNKNOWN};
    }
    history_expect(&reuse->history, chunk_count);
    tick(reuse);
    struct past_use *past = history_claim(&reuse->history, hash, now);
    struct noted_use use = {usage_of_new(now, parent), DEPTH_UNKNOWN};
    if (past->use_count > 0) {
        use = note_return(reuse, *past, parent);
    }
    past->time = LOW_BITS(now, HISTORY_AGE_BITS + 1);
    past->kind = use.usage.kind;
    past->halvings = LOW_BITS(usage_halvings(use.usage), 3);
    past->use_count = MIN(past->use_count + 1U, MOST_USES) & MOST_USES;
    census_note_use(&reuse->census, waiter_of(*past, now));
    return use;
}

float reuse_worth(const struct reuse *reuse, struct usage usage)
{
    return reuse->learns ? forecast_worth(&reuse->forecast, usage.kind, reuse->now - usage.time)
                         : 0;
}
