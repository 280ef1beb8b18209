// A step as the layers see it: its rows, and how each layer gets at their KV.
#ifndef KVFERRY_ENGINE_MODEL_PASS_H
#define KVFERRY_ENGINE_MODEL_PASS_H

#include "engine/model/model.h"

// Called on the host before a layer's attention is queued. The device works on meanwhile.
struct layer_gate {
    void (*await)(void *context, uint32_t layer); // may be NULL
    void *context;
};

enum {
    NO_SLAB = -1
};

// Fills the slabs with a sequence's far keys: for each full layer in turn, from the first key on.
struct far_keys {
    // Waits until the next slab is there, and says which it is. After a failure, always NO_SLAB.
    int32_t (*await)(void *context);

    // All that reads that slab has been queued.
    void (*release)(void *context);

    // Follows the last layer. Returns whether all have come.
    bool (*end)(void *context);
    void *context;
};

// The last sequence of a batch, if it streams.
struct far_sequence {
    uint32_t far_count;
    uint32_t row_count;
    uint32_t token_count;
    uint32_t near_most_rows;               // of the other sequences
    int32_t near_blocks[MAX_BLOCK_TABLES]; // where the entry for far_count is in the batch's blocks
};

// Where a step's KV comes from, besides the pool.
struct kv_sources {
    struct layer_gate gate;
    struct far_keys far;
};

struct pass {
    struct batch batches[MAX_BLOCK_TABLES];
    const struct drawn *previous;
    const struct far_sequence *far;
    struct kv_sources sources;
};

// Queues the pass, which writes the rows' KV and leaves the input to `head` in `hidden`.
void model_forward(const struct model *model, const struct pass *pass);

// Only the slots and the blocks differ from layer to layer.
const struct batch *pass_batch(const struct model *model, const struct pass *pass, uint32_t layer);

// Queues a layer's attention, once its rows' entries are written.
void pass_attend(const struct model *model, const struct pass *pass, uint32_t layer,
                 const void *qkv, void *out);

#endif
