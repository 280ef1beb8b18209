// The families of models, each described by how it differs from Llama.
#ifndef KVFERRY_ENGINE_CHECKPOINT_FAMILY_H
#define KVFERRY_ENGINE_CHECKPOINT_FAMILY_H

#include <jansson.h>
#include <stdbool.h>

#include "kvferry.h"

enum {
    MAX_FAMILY_DEFAULTS = 16
};

// Which layers have a sliding window, unless layer_types says.
enum windows {
    WINDOWS_NEVER,
    WINDOWS_EVERYWHERE,
    WINDOWS_IN_LATE_LAYERS,
    WINDOWS_IN_PATTERN, // and those layers have a RoPE of their own
};

enum router {
    ROUTER_NONE,
    ROUTER_SOFTMAX,
    ROUTER_SIGMOID,
};

struct family {
    const char *model_type;
    const char *architecture;
    const char *outer_type; // of a checkpoint that has such a model as its text_config, or NULL
    const char *outer_architecture;
    enum windows windows;
    enum router router;
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool has_qkv_bias;
    bool has_qk_norm;
    bool has_latents;
    bool has_gelu;
    bool has_output_norms;
    bool has_offset_norms;
    bool scales_embeddings;
    bool ties_embeddings; // by default

    // What transformers takes for a key that is absent. A null is not absent.
    struct family_default {
        const char *key;
        double value;
    } defaults[MAX_FAMILY_DEFAULTS];
};

// `json` is all of config.json. `model` gets its part about the language model, with the family's
// defaults filled in; release it with json_decref whatever is returned.
kvf_status family_find(const json_t *json, const struct family **family, json_t **model);

#endif
