#include "engine/scheduler/costs.h"

#include "base/clock.h"

#define REMEMBERED_NS (2.0 * NS_PER_SECOND)

// Rates are rough, and computing takes the device from whoever comes next.
#define LEAST_GAIN_NS (100 * NS_PER_MS)

enum {
    LEAST_PREFILL_ROWS = 64 // fewer are bound by reading the weights
};

static double work_of(const struct costs *costs, uint32_t first_token, uint32_t end_token)
{
    double middle = ((double)first_token + end_token) / 2;
    return (end_token - first_token) * (costs->token_work + middle * costs->pair_work);
}

static void note(struct costs *costs, double work, uint64_t took_ns)
{
    double kept = REMEMBERED_NS / (REMEMBERED_NS + (double)took_ns);
    costs->done_work = costs->done_work * kept + work;
    costs->done_ns = costs->done_ns * kept + (double)took_ns;
}

void costs_note_prefill(struct costs *costs, uint32_t token_count, uint64_t took_ns)
{
    if (token_count >= LEAST_PREFILL_ROWS) {
        note(costs, work_of(costs, 0, token_count), took_ns);
    }
}

void costs_note_step(struct costs *costs, const struct schedule *step, uint64_t took_ns)
{
    double total = 0;
    uint32_t most_rows = 0;
    for (const struct work *work = step->works; work < step->works + step->work_count; work++) {
        total += work_of(costs, work->first_token, work->first_token + work->row_count);
        most_rows = MAX(most_rows, work->row_count);
    }
    if (most_rows >= LEAST_PREFILL_ROWS && !step->overlapping && !step->streaming) {
        note(costs, total, took_ns);
    }
}

uint64_t costs_compute_ns(const struct costs *costs, uint32_t first_token, uint32_t end_token)
{
    return costs->done_work == 0 ? 0
                                 : (uint64_t)(work_of(costs, first_token, end_token) *
                                              costs->done_ns / costs->done_work);
}

// A device that has other work computes only what the tier would be slower at.
uint32_t costs_first_to_load(const struct costs *costs, struct far_tokens far)
{
    uint64_t all_ns = costs_compute_ns(costs, far.first_token, far.end_token);
    if (all_ns == 0 || (!far.device_is_idle && far.fetch_ns <= all_ns)) {
        return far.first_token;
    }
    double token_ns = (double)far.fetch_ns / (far.end_token - far.first_token);
    uint32_t best = far.end_token;
    uint64_t best_ns = all_ns;
    for (uint32_t split = (uint32_t)round_up(far.first_token + 1, far.multiple);
         split < far.end_token; split += far.multiple) {
        uint64_t both_ns = MAX(costs_compute_ns(costs, far.first_token, split),
                               (uint64_t)(token_ns * (far.end_token - split)));
        if (both_ns < best_ns) {
            best = split;
            best_ns = both_ns;
        }
    }
    return best_ns + LEAST_GAIN_NS <= far.fetch_ns ? best : far.first_token;
}
