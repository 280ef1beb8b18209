// What a checkpoint's config.json and generation_config.json say.
#ifndef KVFERRY_ENGINE_CHECKPOINT_CONFIG_H
#define KVFERRY_ENGINE_CHECKPOINT_CONFIG_H

#include "base/buffer.h"
#include "engine/checkpoint/rope.h"
#include "engine/engine.h"

enum {
    MAX_MODEL_LAYERS = 512,
    MAX_EOS_TOKENS = 32,
};

// Attention whose cache has one latent and one RoPE part for a token, which all heads share.
struct latent_sizes {
    uint32_t dim;        // 0 with plain attention
    uint32_t query_rank; // 0 if one matrix makes the queries
    uint32_t plain_dim;  // of a head's query and key, before their RoPE part
    uint32_t value_dim;
};

// The last layers may have routed experts, and then their MLP is that of the shared ones.
struct expert_sizes {
    uint32_t layer_count;
    uint32_t width;
    uint32_t shared_width;
    struct routing routing;
};

struct config {
    uint32_t vocabulary_size;
    uint32_t width;
    uint32_t mlp_width;
    uint32_t layer_count;
    uint32_t head_count;
    uint32_t kv_head_count; // 1 with latents
    uint32_t head_dim;      // as in an attention_shape
    uint32_t rope_dim;      // this much of a head is rotated
    struct latent_sizes latent;
    struct expert_sizes experts;
    uint32_t context_tokens;
    uint32_t window_tokens[MAX_MODEL_LAYERS]; // 0 for full attention
    float norm_epsilon;
    float norm_offset; // is added to the weights of norms
    float score_scale;
    struct rope ropes[MAX_ROPES];
    uint32_t rope_count;
    uint8_t layer_ropes[MAX_MODEL_LAYERS]; // which of them
    bool has_qkv_bias; // with latents, in the matrices that read the layer's input
    bool has_output_bias;
    bool has_mlp_bias;
    bool has_qk_norm;
    bool has_output_norms; // of what attention and the MLP add to the residual
    bool has_gelu;
    bool scales_embeddings; // by the root of the width
    bool ties_embeddings;
    bool names_dtype;
    enum dtype dtype;

    uint32_t eos_tokens[MAX_EOS_TOKENS];
    uint32_t eos_count;
    struct sampling sampling;
};

static inline bool config_has_experts(const struct config *config, uint32_t layer)
{
    return layer >= config->layer_count - config->experts.layer_count;
}

// A model that the engine cannot run is refused by the name of what it lacks. `text` gets the
// config.json that was read; free it whatever is returned.
kvf_status config_read(const char *folder, struct config *config, struct buffer *text);

#endif
