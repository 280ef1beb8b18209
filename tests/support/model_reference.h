// The arithmetic of kernels/model/ops.h, one row at a time, plainly and in double precision.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_REFERENCE_H
#define KVFERRY_TESTS_SUPPORT_MODEL_REFERENCE_H

#include "kernels/model/ops.h"

double reference_dot(const float *left, const float *right, size_t count);

// In place.
void reference_norm(double *values, const float *weights, size_t count, double epsilon);
void reference_rotate(double *head, const float *angles, size_t head_dim);
void reference_rotate_neighbours(double *values, const float *angles, size_t count);

// Each of `entries` is a key and then its value, or for a latent shape only the key.
void reference_attend(const struct attention_shape *shape, const float *query,
                      const float *const *entries, size_t entry_count, double *out);

// E4M3. Encoding takes the nearest code, of two the even one; NaN is not among them.
double reference_fp8_value(uint8_t code);
uint8_t reference_fp8_code(double value);

struct ranked_token {
    double logit;
    uint32_t token;
};

// Likeliest first; among equals, the lowest id.
void reference_sort(struct ranked_token *ranked, size_t count);

// In that order. The logits become log-probabilities.
void reference_logprobs(const float *logits, size_t count, struct ranked_token *ranked);

// Ranks the logits after the changes, and returns how many the draw keeps.
size_t reference_keep(const float *logits, size_t count, const struct draw *draw,
                      const struct logit_change *changes, struct ranked_token *ranked);
uint32_t reference_winner(const struct ranked_token *kept, size_t count, const struct draw *draw);

#endif
