// The arithmetic of kernels/model/ops.h, one row at a time, plainly and in double precision.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_REFERENCE_H
#define KVFERRY_TESTS_SUPPORT_MODEL_REFERENCE_H

#include "kernels/model/ops.h"

double reference_dot(const float *left, const float *right, size_t count);

// In place.
void reference_norm(double *values, const float *weights, size_t count, double epsilon);
void reference_rotate(double *head, const float *angles, size_t head_dim);

// Each of `entries` is a key and then its value.
void reference_attend(const float *query, const float *const *entries, size_t entry_count,
                      size_t head_dim, double scale, double *out);

struct ranked_token {
    double logit;
    uint32_t token;
};

// Likeliest first; among equals, the lowest id. The logits become log-probabilities.
void reference_logprobs(const float *logits, size_t count, struct ranked_token *ranked);

// Ranks the logits after the changes, and returns how many the draw keeps.
size_t reference_keep(const float *logits, size_t count, const struct draw *draw,
                      const struct logit_change *changes, struct ranked_token *ranked);
uint32_t reference_winner(const struct ranked_token *kept, size_t count, const struct draw *draw);

#endif
