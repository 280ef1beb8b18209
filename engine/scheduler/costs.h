// What computing KV costs, and so how much of a prefix is worth loading. It knows no clock.
#ifndef KVFERRY_ENGINE_SCHEDULER_COSTS_H
#define KVFERRY_ENGINE_SCHEDULER_COSTS_H

#include "engine/scheduler/scheduler.h"

// Work is in any one unit.
struct costs {
    double token_work; // of a token, but for its attention
    double pair_work;  // of its attention to one token before it

    // Of the prefills so far; older ones count for less.
    double done_work;
    double done_ns;
};

// A prefill of this many tokens from the start, or a step, has taken this long.
void costs_note_prefill(struct costs *costs, uint32_t token_count, uint64_t took_ns);
void costs_note_step(struct costs *costs, const struct schedule *step, uint64_t took_ns);

// How long those tokens of a prompt would take, or 0 before the first prefill.
uint64_t costs_compute_ns(const struct costs *costs, uint32_t first_token, uint32_t end_token);

// Tokens that a disk or a peer has.
struct far_tokens {
    uint32_t first_token;
    uint32_t end_token;
    uint32_t multiple; // of the tokens at which a load may begin
    uint64_t fetch_ns; // of them all, or 0 if that is unknown
    bool device_is_idle;
};

// Where to begin loading them, so as to be done soonest if those before are computed meanwhile.
// That is `first_token` to load them all, and `end_token` to load none.
uint32_t costs_first_to_load(const struct costs *costs, struct far_tokens far);

#endif
