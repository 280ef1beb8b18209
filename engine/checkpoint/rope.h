// The frequencies of rotary position embeddings, plain or scaled.
#ifndef KVFERRY_ENGINE_CHECKPOINT_ROPE_H
#define KVFERRY_ENGINE_CHECKPOINT_ROPE_H

#include <jansson.h>

#include "kernels/model/ops.h"

enum {
    ROPE_FULL,
    ROPE_SLIDING,
    MAX_ROPES,
};

struct rope {
    float frequencies[MAX_HEAD_DIM / 2]; // radians a token, for each pair of a head's dimensions
    float scale;                         // of the cosines and sines
    float latent_score_gain; // what YaRN multiplies whole scores by, in latent attention
};

// `config` is all of config.json. YaRN may lengthen `context_tokens`.
kvf_status rope_read(const json_t *config, uint32_t head_dim, uint32_t *context_tokens,
                     struct rope *rope);

// For a model whose full and sliding layers have a RoPE each.
kvf_status rope_read_by_layer_type(const json_t *config, uint32_t head_dim,
                                   uint32_t *context_tokens, struct rope ropes[MAX_ROPES]);

#endif
