// Nothing is sorted: top_k, top_p and min_p each become a least logit, the first two by counting
// the tokens, or their probability, under the leading bits of their logits.
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/noise.h"

enum {
    DIGIT_BITS = 11,
    DIGIT_VALUES = 1 << DIGIT_BITS,
    DIGIT_COUNT = 3,
};

#define SIGN_BIT 0x80000000U
#define WHOLE_WEIGHT 0x1p38F // sums of weights are whole numbers, which add up in any order

struct sample_job {
    const struct device *device;
    const float *logits;
    const struct draw *draws;
    const struct logit_change *changes;
    struct drawn *drawn;
};

// Those still in the running, by rising id.
struct candidates {
    float *logits;
    float *weights; // probability, as a share of the likeliest's
    uint32_t *tokens;
    size_t count;
};

size_t cpu_sample_scratch_bytes(uint32_t vocabulary_size)
{
    return vocabulary_size * (2 * sizeof(float) + sizeof(uint32_t));
}

static float without_nan(float logit)
{
    return logit > -INFINITY ? logit : -INFINITY;
}

// Whole numbers that rise as logits fall. Both zeros have the same.
static uint32_t rank_of(float logit)
{
    uint32_t bits = 0;
    logit += 0.0F;
    memcpy(&bits, &logit, sizeof bits);
    uint32_t if_negative = 0U - (bits >> 31);
    return bits ^ (~if_negative & ~SIGN_BIT);
}

static uint64_t whole_weight(float weight)
{
    return (uint64_t)(int64_t)(weight * WHOLE_WEIGHT);
}

// The rank at which the likeliest candidates first amount to `wanted`, by count or by weight.
static uint32_t find_last_rank(const struct candidates *all, bool by_weight, uint64_t wanted)
{
    uint64_t prefix = 0;
    for (int shift = (DIGIT_COUNT - 1) * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint64_t amounts[DIGIT_VALUES] = {0};
        for (size_t i = 0; i < all->count; i++) {
            uint64_t digits = rank_of(all->logits[i]) >> shift;
            if (digits >> DIGIT_BITS == prefix) {
                amounts[digits % DIGIT_VALUES] += by_weight ? whole_weight(all->weights[i]) : 1;
            }
        }
        size_t digit = 0;
        for (; digit < DIGIT_VALUES - 1 && amounts[digit] < wanted; digit++) {
            wanted -= amounts[digit];
        }
        prefix = prefix << DIGIT_BITS | digit;
    }
    return (uint32_t)prefix;
}

static void keep_up_to_rank(struct candidates *all, uint32_t last_rank)
{
    const struct candidates old = *all;
    size_t kept = 0;
    for (size_t i = 0; i < old.count; i++) {
        float logit = old.logits[i];
        old.logits[kept] = logit;
        old.weights[kept] = old.weights[i];
        old.tokens[kept] = old.tokens[i];
        kept += rank_of(logit) <= last_rank; // a branch would often be mispredicted
    }
    all->count = kept;
}

static void keep_top_k(const struct cpu_loops *loops, struct candidates *all, uint32_t top_k)
{
    // Each of top_k groups has a logit of at least this, which rules out most tokens quickly.
    float least = INFINITY;
    size_t group = all->count / top_k;
    for (size_t i = 0; i < top_k; i++) {
        least = fminf(least, loops->largest(all->logits + i * group, group));
    }
    keep_up_to_rank(all, rank_of(least));
    keep_up_to_rank(all, find_last_rank(all, false, top_k));
}

static void keep_top_p(struct candidates *all, const struct draw *draw, float largest)
{
    uint64_t total = 0;
    for (size_t i = 0; i < all->count; i++) {
        total += whole_weight(all->weights[i]);
    }
    // However many tokens weigh less than this, together they are half of what may be dropped.
    float least_weight = (1 - draw->top_p) / 2 * ((float)total / WHOLE_WEIGHT) / (float)all->count;
    keep_up_to_rank(all, rank_of(largest + draw->temperature * logf(fminf(least_weight, 0.5F))));
    uint64_t wanted = (uint64_t)fmax(ceil((double)total * draw->top_p), 1);
    keep_up_to_rank(all, find_last_rank(all, true, wanted));
}

static uint32_t find_winner(const struct candidates *all, const struct draw *draw, float largest)
{
    const float slack = 0.99F; // for rounding in the bound below
    float least_weight = fmaxf(fminf(draw->min_p, 1), slack * expf(-NOISE_GUMBEL_SPAN));
    float best = -INFINITY;
    float best_weight = 0;
    uint32_t winner = 0;
    for (size_t i = 0; i < all->count; i++) {
        // The noise for a uniform u is below -log(1 - u), which spares most tokens the logarithms.
        uint32_t token = all->tokens[i];
        if (all->weights[i] < least_weight ||
            all->weights[i] < best_weight * (1 - noise_uniform(draw->seed, token))) {
            continue;
        }
        float sum =
            (all->logits[i] - largest) / draw->temperature + noise_gumbel(draw->seed, token);
        if (sum > best) {
            best = sum;
            best_weight = slack * expf(sum);
            winner = token;
        }
    }
    return winner;
}

static uint32_t draw_token(const struct cpu_loops *loops, struct candidates *all,
                           const struct draw *draw)
{
    float largest = loops->largest(all->logits, all->count);
    float scale = draw->temperature > 0 ? fmaxf(LOG2_E / draw->temperature, FLT_MIN) : INFINITY;
    if (isinf(scale) || isinf(largest)) {
        uint32_t token = 0;
        while (all->logits[token] < largest) {
            token++;
        }
        return token;
    }
    loops->exponentiate(all->logits, all->count, largest, scale, all->weights);
    for (size_t i = 0; i < all->count; i++) {
        all->tokens[i] = (uint32_t)i;
    }
    if (draw->top_k > 0 && draw->top_k < all->count) {
        keep_top_k(loops, all, draw->top_k);
    }
    if (draw->top_p < 1) {
        keep_top_p(all, draw, largest);
    }
    return find_winner(all, draw, largest);
}

// Leaves logits in `top_logprobs`. Places beyond a tiny vocabulary hold token 0 and -INFINITY.
static void find_top(const struct candidates *all, uint32_t top_count, struct drawn *drawn)
{
    for (uint32_t place = 0; place < top_count; place++) {
        drawn->top_logprobs[place] = -INFINITY;
    }
    for (uint32_t token = 0; top_count > 0 && token < all->count; token++) {
        float logit = all->logits[token];
        if (token >= top_count && logit <= drawn->top_logprobs[top_count - 1]) {
            continue;
        }
        uint32_t place = MIN(token, top_count - 1);
        for (; place > 0 && logit > drawn->top_logprobs[place - 1]; place--) {
            drawn->top_logprobs[place] = drawn->top_logprobs[place - 1];
            drawn->top_tokens[place] = drawn->top_tokens[place - 1];
        }
        drawn->top_logprobs[place] = logit;
        drawn->top_tokens[place] = token;
    }
}

static void run_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct sample_job *job = argument;
    const struct cpu_loops *loops = job->device->loops;
    const struct draw *draw = &job->draws[task];
    size_t size = job->device->params.vocabulary_size;
    const float *logits = job->logits + task * size;
    float *scratch = cpu_scratch(job->device, thread);
    struct candidates all = {scratch, scratch + size, (uint32_t *)(scratch + 2 * size), size};
    for (size_t i = 0; i < size; i++) {
        all.logits[i] = without_nan(logits[i]);
    }
    ASSERT(draw->top_count <= MAX_TOP_LOGPROBS);
    struct drawn drawn = {0};
    float largest = 0;
    float log_sum = 0;
    if (draw->wants_logprob) {
        largest = loops->largest(all.logits, size);
        log_sum = logf(loops->exponentiate(all.logits, size, largest, LOG2_E, all.weights));
        find_top(&all, draw->top_count, &drawn);
    }
    for (uint32_t i = 0; i < draw->change_count; i++) {
        const struct logit_change *change = &job->changes[draw->first_change + i];
        ASSERT(change->token < size);
        float logit = all.logits[change->token];
        logit = logit > 0 ? logit / change->divisor : logit * change->divisor;
        all.logits[change->token] = without_nan(logit + change->bias);
    }
    drawn.token = draw_token(loops, &all, draw);
    if (draw->wants_logprob) {
        drawn.logprob = without_nan(logits[drawn.token] - largest - log_sum);
        for (uint32_t i = 0; i < draw->top_count; i++) {
            drawn.top_logprobs[i] = without_nan(drawn.top_logprobs[i] - largest - log_sum);
        }
    }
    job->drawn[task] = drawn;
}

void cpu_sample(struct device *device, const float *logits, const struct draw *draws,
                uint32_t count, const struct logit_change *changes, struct drawn *drawn)
{
    thread_pool_run(device->pool, run_task,
                    &(struct sample_job){device, logits, draws, changes, drawn}, count);
}
