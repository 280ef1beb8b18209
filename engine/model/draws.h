// Turns a sequence's sampling settings into the draw of one token.
#ifndef KVFERRY_ENGINE_MODEL_DRAWS_H
#define KVFERRY_ENGINE_MODEL_DRAWS_H

#include "engine/scheduler/sequence.h"

// The changes of a step's draws. Starts as {0}, with `places` zeroed for each token of the
// vocabulary.
struct change_list {
    struct buffer changes; // struct logit_change
    uint32_t *places;      // within one draw, where a token's change is, plus 1
};

// The draw of the token at `position`. It depends on the seed and the place in the answer, and not
// on the batch, on preemption or on drafts.
struct draw draw_for(const struct sequence *sequence, uint32_t position, struct change_list *list);

#endif
