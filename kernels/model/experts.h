// A layer's routed experts, as DeepSeek-V2 and V3 choose and weigh them.
#ifndef KVFERRY_KERNELS_MODEL_EXPERTS_H
#define KVFERRY_KERNELS_MODEL_EXPERTS_H

#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_EXPERTS = 512,
    MAX_CHOSEN_EXPERTS = 16,
};

// An expert's *score* is the softmax, or the sigmoid, of the router's logits, all in float32. Its
// *rank* is that plus its bias. Experts form equal runs called groups, and a group ranks as the sum
// of its `group_rank_count` best. Outside the best `chosen_group_count` groups ranks count as 0.
// The best `chosen_count` are chosen; among equals, here as among groups, the lowest index.
//
// A chosen expert weighs `scale` times its score, which if it `normalises` is first divided by
// 1e-20 plus the sum of the chosen scores.
struct routing {
    uint32_t expert_count; // 0 in a model that has none
    uint32_t chosen_count;
    uint32_t group_count; // 1 leaves all in the running
    uint32_t chosen_group_count;
    uint32_t group_rank_count; // 1 or 2
    float scale;
    bool has_sigmoid;
    bool normalises;
};

struct weight;

// The arrays are in host memory, have an item for each expert, and are copied.
struct expert_weights {
    const struct weight *router;          // [expert][width]
    const float *biases;                  // or NULL
    const struct weight *const *gate_ups; // [gate, up][expert_width][width]
    const struct weight *const *downs;    // [width][expert_width]
};

#endif
