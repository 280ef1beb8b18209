// A layer's routed experts, as DeepSeek-V2 and V3 choose and weigh them.
#ifndef KVFERRY_KERNELS_MODEL_EXPERTS_H
#define KVFERRY_KERNELS_MODEL_EXPERTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_EXPERTS = 512,
    MAX_CHOSEN_EXPERTS = 16,
};

#define CHOSEN_SCORES_EPSILON 1e-20F

// An expert's *score* is the softmax, or the sigmoid, of the router's logits, all in float32. Its
// *rank* is that plus its bias. Experts form equal runs called groups, and a group ranks as the sum
// of its `group_rank_count` best. From the best `chosen_group_count` groups the best `chosen_count`
// experts are chosen; among equals, here as among groups, the lowest index. A rank that is NaN
// counts as -INFINITY, so that every row has its full count of different experts.
//
// A chosen expert weighs `scale` times its score, which if it `normalises` is first divided by
// CHOSEN_SCORES_EPSILON plus the sum of the chosen scores.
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

// Why no device takes this routing of one expert or more, or NULL.
static inline const char *routing_flaw(const struct routing *routing)
{
    if (routing->expert_count > MAX_EXPERTS) {
        return "a layer has more than 512 routed experts";
    }
    if (routing->chosen_count == 0 || routing->chosen_count > MAX_CHOSEN_EXPERTS) {
        return "a token must choose from 1 to 16 experts";
    }
    if (routing->group_count == 0 || routing->expert_count % routing->group_count != 0) {
        return "the experts do not form groups of equal size";
    }
    uint32_t group_size = routing->expert_count / routing->group_count;
    if (routing->chosen_group_count > routing->group_count) {
        return "a token chooses more groups of experts than there are";
    }
    if (routing->chosen_count > routing->chosen_group_count * group_size) {
        return "a token chooses more experts than its chosen groups have";
    }
    if (routing->group_rank_count == 0 || routing->group_rank_count > 2 ||
        routing->group_rank_count > group_size) {
        return "a group of experts must rank by its best 1 or 2, and have that many";
    }
    return NULL;
}

struct weight;

// The arrays are in host memory, have an item for each expert, and are copied.
struct expert_weights {
    const struct weight *router;          // [expert][width]
    const float *biases;                  // or NULL
    const struct weight *const *gate_ups; // [gate, up][expert_width][width]
    const struct weight *const *downs;    // [width][expert_width]
};

#endif
