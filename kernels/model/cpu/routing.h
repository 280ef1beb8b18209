// Which experts a row goes to, by the rules of kernels/model/experts.h.
#ifndef KVFERRY_KERNELS_MODEL_CPU_ROUTING_H
#define KVFERRY_KERNELS_MODEL_CPU_ROUTING_H

#include "kernels/model/experts.h"

struct expert_choice {
    uint32_t expert;
    float factor;
};

// Fills `chosen_count` choices, best first.
void cpu_route(const struct routing *routing, const float *logits, const float *biases,
               struct expert_choice *choices);

#endif
