#include "engine/tiers/gate.h"

#include "kvferry.h"

enum {
    LAYER_PATIENCE_MS = 250
};

void await_layer_of_op(void *op, uint32_t layer)
{
    if (kvf_op_wait_layer(op, layer, LAYER_PATIENCE_MS) == KVF_PENDING) {
        kvf_op_cancel(op);
    }
}
