#include "kvstore/eviction/reuse.h"

#include "base/util.h"

enum {
    REVISION_USES = 1024
};

kvf_status reuse_open(struct reuse *reuse, bool learns)
{
    reuse->now = 0;
    reuse->learns = learns;
    forecast_open(&reuse->forecast);
    return history_open(&reuse->history);
}

void reuse_close(struct reuse *reuse)
{
    history_close(&reuse->history);
}

// One set is looked at in each tick, so each of its keys stands for as many as there are sets.
static void sample_waiting(struct reuse *reuse)
{
    const struct past_use *set = history_visit(&reuse->history, reuse->now);
    for (const struct past_use *use = set; use < set + HISTORY_WAYS; use++) {
        if (use->use_count > 0) {
            forecast_note_waiting(&reuse->forecast, use->kind, past_use_age(*use, reuse->now),
                                  reuse->history.set_count);
        }
    }
}

struct usage reuse_note(struct reuse *reuse, uint64_t hash, struct usage parent,
                        uint64_t chunk_count)
{
    uint64_t now = ++reuse->now;
    if (!reuse->learns) {
        return usage_of_new(now, (struct usage){0});
    }
    history_expect(&reuse->history, chunk_count);
    sample_waiting(reuse);
    if (now % REVISION_USES == 0) {
        // Evidence lasts about as long as the history does.
        double remembered = (double)reuse->history.set_count * HISTORY_WAYS;
        forecast_revise(&reuse->forecast, 1 - REVISION_USES / remembered);
    }
    struct past_use *past = history_claim(&reuse->history, hash, now);
    struct usage usage = usage_of_new(now, parent);
    if (past->use_count > 0) {
        forecast_note_return(&reuse->forecast, past->kind, past_use_age(*past, now));
        usage = usage_of_reused(now, past->use_count + 1, past_use_age(*past, now), parent);
    }
    past->time = LOW_BITS(now, HISTORY_AGE_BITS + 1);
    past->kind = usage.kind;
    past->use_count = MIN(past->use_count + 1U, MOST_USES) & MOST_USES;
    return usage;
}

float reuse_worth(const struct reuse *reuse, struct usage usage)
{
    return reuse->learns ? forecast_worth(&reuse->forecast, usage.kind, reuse->now - usage.time)
                         : 0;
}
