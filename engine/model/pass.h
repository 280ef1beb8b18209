// A step as the layers see it: its rows, and how each layer gets at their KV.
#ifndef KVFERRY_ENGINE_MODEL_PASS_H
#define KVFERRY_ENGINE_MODEL_PASS_H

#include "engine/model/model.h"

// Called on the host before a layer's attention is queued. The device works on meanwhile.
struct layer_gate {
    void (*await)(void *context, uint32_t layer); // may be NULL
    void *context;
};

struct pass {
    struct batch batch;
    const struct drawn *previous;
    struct layer_gate gate;
};

// Only the slots and the blocks differ from layer to layer.
const struct batch *pass_batch(const struct model *model, const struct pass *pass, uint32_t layer);

// Queues a layer's attention, once its rows' entries are written.
void pass_attend(const struct model *model, const struct pass *pass, uint32_t layer,
                 const void *qkv, void *out);

#endif
