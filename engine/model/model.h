// One rank's share of a transformer on a device: its weights and its forward pass.
#ifndef KVFERRY_ENGINE_MODEL_MODEL_H
#define KVFERRY_ENGINE_MODEL_MODEL_H

#include "engine/checkpoint/safetensors.h"
#include "engine/model/cache.h"
#include "engine/model/share.h"
#include "engine/scheduler/costs.h"
#include "transport/collectives/collective.h"

struct linear {
    const struct weight *weight;
    const struct weight *bias;
};

struct latent_weights {
    struct linear query_down; // and its norm, if the queries have a low rank
    const struct weight *query_norm;
    struct linear queries;
    struct linear down; // to the latent and its RoPE part
    const struct weight *norm;
    const struct weight *up; // see up_projection
};

struct mlp {
    struct linear gate_up;
    struct linear down;
    uint32_t width; // of this rank's share
};

// What its family lacks is NULL.
struct layer {
    const struct weight *attention_norm;
    struct linear qkv;
    const struct weight *query_norm;
    const struct weight *key_norm;
    struct latent_weights latent; // in place of those three
    struct linear output;
    const struct weight *attention_output_norm;

    const struct weight *mlp_norm;
    struct mlp mlp;
    const struct experts *experts;
    const struct weight *mlp_output_norm;
};

// All its memory is the device's, and goes with it.
struct model {
    const struct model_ops *ops;
    struct device *device;
    const struct config *config;
    struct share share;
    const struct collective_ops *collective_ops; // with several ranks
    struct collective *collective;
    enum dtype dtype; // see device_params
    enum dtype activation_dtype;
    bool has_fp8_kv;
    struct cache cache;

    const struct weight *embeddings;
    const struct weight *final_norm;
    const struct weight *head;
    struct layer layers[MAX_MODEL_LAYERS];
    float *frequencies[MAX_ROPES];

    // A row for each token of a step.
    void *residual;
    void *hidden; // a block's input
    void *change; // its output, for the residual
    void *wide;   // the queries with any keys and values, weighted latents, or a gate and its input
    void *inner;  // the input to a later matrix of a block
    void *latents; // as in latent_rows
    void *absorbed;
    float *angles[MAX_ROPES];

    // A row for each draw.
    float *logits;
    float *logit_parts; // of all ranks, if there are several
};

// Gives a status of the model's device its message.
kvf_status model_explain(const struct model *model, kvf_status status, const char *doing);
kvf_status model_allocate(const struct model *model, uint64_t size_bytes, void *pointer);
kvf_status model_allocate_host(const struct model *model, uint64_t size_bytes, void *pointer);

// Fills in what the device must know of this rank's share, whatever the size of a step.
void model_describe(const struct model *model, struct device_params *params);

// With no prefill timed yet.
struct costs model_costs(const struct config *config);

// Without `tensors` the weights are random, and always the same.
kvf_status model_load_weights(struct model *model, const struct safetensors *tensors);
kvf_status model_allocate_activations(struct model *model, const struct device_params *limits);

struct attention_shape model_attention_shape(const struct model *model, uint32_t layer);

// Queues the logits of those rows of `hidden`. Only rank 0 gets them, in `logits`.
void model_find_logits(const struct model *model, const uint32_t *rows, uint32_t count);

// Queues a collective in place, if there are several ranks.
void model_with_all_ranks(const struct model *model, enum collective_kind kind, enum dtype dtype,
                          void *values, uint64_t count);

#endif
