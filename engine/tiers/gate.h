// What holds a step's layer back until its KV is there.
#ifndef KVFERRY_ENGINE_TIERS_GATE_H
#define KVFERRY_ENGINE_TIERS_GATE_H

#include <stdint.h>

// A layer_gate for a load by layer, whose op is the context. A layer that is long in coming would
// hold up the whole engine, so then it cancels the load, and the step's work on it is void.
void await_layer_of_op(void *op, uint32_t layer);

#endif
