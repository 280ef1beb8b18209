// One rank's share of a transformer on a device: its weights, its KV pages and its forward pass.
#ifndef KVFERRY_ENGINE_MODEL_MODEL_H
#define KVFERRY_ENGINE_MODEL_MODEL_H

#include "engine/checkpoint/safetensors.h"
#include "engine/model/share.h"
#include "transport/collectives/collective.h"

struct linear {
    const struct weight *weight;
    const struct weight *bias;
};

struct layer {
    const struct weight *attention_norm;
    const struct weight *query_norm;
    const struct weight *key_norm;
    const struct weight *mlp_norm;
    struct linear qkv;
    struct linear output;
    struct linear gate_up;
    struct linear down;
    void *pages;
};

// All its memory is the device's, and goes with it.
struct model {
    const struct model_ops *ops;
    struct device *device;
    const struct config *config;
    struct share share;
    const struct collective_ops *collective_ops; // with several ranks
    struct collective *collective;
    enum dtype kv_dtype;
    enum dtype activation_dtype;
    uint32_t block_tokens;
    uint32_t block_count;

    const struct weight *embeddings;
    const struct weight *final_norm;
    const struct weight *head;
    struct layer layers[MAX_MODEL_LAYERS];
    float *frequencies;

    // A row for each token of a step.
    void *residual;
    void *hidden; // a block's input
    void *change; // its output, for the residual
    void *wide;   // the queries, keys and values, and then the gate and its input
    void *inner;  // the input to a layer's second matrix
    float *angles;

    // A row for each draw.
    float *logits;
    float *logit_parts; // of all ranks, if there are several
};

// Gives a status of the model's device its message.
kvf_status model_explain(const struct model *model, kvf_status status, const char *doing);
kvf_status model_allocate(const struct model *model, uint64_t size_bytes, void *pointer);
kvf_status model_allocate_host(const struct model *model, uint64_t size_bytes, void *pointer);

// Without `tensors` the weights are random, and always the same.
kvf_status model_load_weights(struct model *model, const struct safetensors *tensors);
kvf_status model_allocate_activations(struct model *model, const struct device_params *limits);

// One head's key and value for a token.
uint64_t model_entry_bytes(const struct model *model);

// One block of one layer.
uint64_t model_page_bytes(const struct model *model);
kvf_status model_allocate_pages(struct model *model, uint32_t block_count);

// Called on the host before a layer's attention is queued. The device works on meanwhile.
struct layer_gate {
    void (*await)(void *context, uint32_t layer); // may be NULL
    void *context;
};

// Queues the pass, which writes the rows' KV and leaves the input to `head` in `hidden`.
void model_forward(const struct model *model, const struct batch *batch,
                   const struct drawn *previous, struct layer_gate gate);

// Queues the logits of those rows of `hidden`. Only rank 0 gets them, in `logits`.
void model_find_logits(const struct model *model, const uint32_t *rows, uint32_t count);

// Queues a copy of rank 0's draws to the other ranks.
void model_share_draws(const struct model *model, struct drawn *drawn, uint32_t count);

#endif
