// The rules of kernels/model/experts.h in double precision, for the device of model_rig.h.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_EXPERTS_H
#define KVFERRY_TESTS_SUPPORT_MODEL_EXPERTS_H

#include "tests/support/model_rig.h"

struct expert_layer {
    struct test_weight router;
    const float *biases; // or NULL
    struct test_weight *gate_ups;
    struct test_weight *downs;
};

// The weighted sum of what the row's experts give, or NULL if their choice is a near tie.
double *reference_experts(const struct expert_layer *layer, const float *row);

#endif
