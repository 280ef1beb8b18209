#include "tests/support/model_reference.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "kernels/model/noise.h"

double reference_dot(const float *left, const float *right, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += (double)left[i] * right[i];
    }
    return sum;
}

void reference_norm(double *values, const float *weights, size_t count, double epsilon)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    for (size_t i = 0; i < count; i++) {
        values[i] *= weights[i] / sqrt(squares / (double)count + epsilon);
    }
}

void reference_rotate(double *head, const float *angles, size_t head_dim)
{
    size_t half = head_dim / 2;
    for (size_t i = 0; i < half; i++) {
        double first = head[i];
        double second = head[half + i];
        head[i] = first * angles[i] - second * angles[half + i];
        head[half + i] = second * angles[i] + first * angles[half + i];
    }
}

void reference_rotate_neighbours(double *values, const float *angles, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        reference_rotate(values + 2 * i, (float[]){angles[i], angles[count / 2 + i]}, 2);
    }
}

void reference_attend(const struct attention_shape *shape, const float *query,
                      const float *const *entries, size_t entry_count, double *out)
{
    size_t dim = value_dim(shape);
    double *scores = malloc((entry_count + 1) * sizeof *scores);
    ASSERT(scores);
    double largest = -INFINITY;
    for (size_t entry = 0; entry < entry_count; entry++) {
        scores[entry] = shape->scale * reference_dot(query, entries[entry], shape->head_dim);
        largest = fmax(largest, scores[entry]);
    }
    double total = 0;
    for (size_t i = 0; i < dim; i++) {
        out[i] = 0;
    }
    for (size_t entry = 0; entry < entry_count; entry++) {
        double weight = exp(scores[entry] - largest);
        const float *value = entries[entry] + (shape->latent_dim ? 0 : dim);
        total += weight;
        for (size_t i = 0; i < dim; i++) {
            out[i] += weight * value[i];
        }
    }
    for (size_t i = 0; entry_count > 0 && i < dim; i++) {
        out[i] /= total;
    }
    free(scores);
}

enum {
    FP8_SIGN = 0x80,
    FP8_NAN = 0x7f,
};

double reference_fp8_value(uint8_t code)
{
    int exponent = code >> 3 & 0xf;
    double fraction = (code & 7) / 8.0;
    double size = exponent == 0 ? fraction / (1 << 6) : (1 + fraction) * (1 << exponent) / (1 << 7);
    size = (code & FP8_NAN) == FP8_NAN ? NAN : size;
    return code & FP8_SIGN ? -size : size;
}

uint8_t reference_fp8_code(double value)
{
    uint8_t below = 0;
    for (uint8_t step = 64; step > 0; step /= 2) {
        if (reference_fp8_value(below + step) <= fabs(value)) {
            below += step;
        }
    }
    double halfway = (reference_fp8_value(below) + reference_fp8_value(below + 1)) / 2;
    bool rises = fabs(value) > halfway || (fabs(value) == halfway && below % 2 == 1);
    return (uint8_t)(below + rises) | (signbit(value) ? FP8_SIGN : 0);
}

static int compare_ranked(const void *left_entry, const void *right_entry)
{
    const struct ranked_token *left = left_entry;
    const struct ranked_token *right = right_entry;
    if (left->logit != right->logit) {
        return left->logit > right->logit ? -1 : 1;
    }
    return left->token < right->token ? -1 : 1;
}

void reference_sort(struct ranked_token *ranked, size_t count)
{
    qsort(ranked, count, sizeof *ranked, compare_ranked);
}

static void rank(const float *logits, size_t count, const struct logit_change *changes,
                 size_t change_count, struct ranked_token *ranked)
{
    for (uint32_t token = 0; token < count; token++) {
        ranked[token] =
            (struct ranked_token){isnan(logits[token]) ? -INFINITY : logits[token], token};
    }
    for (size_t i = 0; i < change_count; i++) {
        double *logit = &ranked[changes[i].token].logit;
        *logit = *logit > 0 ? *logit / changes[i].divisor : *logit * changes[i].divisor;
        *logit += changes[i].bias;
    }
    reference_sort(ranked, count);
}

static double weight_of(const struct ranked_token *ranked, size_t place, double temperature)
{
    return exp((ranked[place].logit - ranked[0].logit) / temperature);
}

static double total_weight(const struct ranked_token *ranked, size_t count, double temperature)
{
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += weight_of(ranked, i, temperature);
    }
    return total;
}

void reference_logprobs(const float *logits, size_t count, struct ranked_token *ranked)
{
    rank(logits, count, NULL, 0, ranked);
    double log_total = ranked[0].logit + log(total_weight(ranked, count, 1));
    for (size_t i = 0; i < count; i++) {
        ranked[i].logit -= log_total;
    }
}

static size_t with_ties(const struct ranked_token *ranked, size_t kept, size_t count)
{
    while (kept < count && ranked[kept].logit == ranked[kept - 1].logit) {
        kept++;
    }
    return kept;
}

size_t reference_keep(const float *logits, size_t count, const struct draw *draw,
                      const struct logit_change *changes, struct ranked_token *ranked)
{
    rank(logits, count, changes + draw->first_change, draw->change_count, ranked);
    if (draw->temperature == 0 || isinf(ranked[0].logit)) {
        return 1;
    }
    if (draw->top_k > 0 && draw->top_k < count) {
        count = with_ties(ranked, draw->top_k, count);
    }
    if (draw->top_p < 1) {
        double missing = draw->top_p * total_weight(ranked, count, draw->temperature);
        size_t kept = 0;
        do {
            missing -= weight_of(ranked, kept++, draw->temperature);
        } while (missing > 0 && kept < count);
        count = with_ties(ranked, kept, count);
    }
    while (weight_of(ranked, count - 1, draw->temperature) < draw->min_p) {
        count--;
    }
    return count;
}

uint32_t reference_winner(const struct ranked_token *kept, size_t count, const struct draw *draw)
{
    struct ranked_token best = {-INFINITY, kept[0].token};
    for (size_t i = 0; count > 1 && i < count; i++) {
        double noise = -log(-log((double)noise_uniform(draw->seed, kept[i].token)));
        struct ranked_token next = {kept[i].logit / draw->temperature + noise, kept[i].token};
        best = compare_ranked(&next, &best) < 0 ? next : best;
    }
    return best.token;
}
