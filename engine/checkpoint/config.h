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

struct config {
    uint32_t vocabulary_size;
    uint32_t width;
    uint32_t mlp_width;
    uint32_t layer_count;
    uint32_t head_count;
    uint32_t kv_head_count;
    uint32_t head_dim;
    uint32_t context_tokens;
    uint32_t window_tokens[MAX_MODEL_LAYERS]; // 0 for full attention
    float norm_epsilon;
    struct rope rope;
    bool has_qkv_bias;
    bool has_output_bias;
    bool has_mlp_bias;
    bool has_qk_norm;
    bool ties_embeddings;
    bool names_dtype;
    enum dtype dtype;

    uint32_t eos_tokens[MAX_EOS_TOKENS];
    uint32_t eos_count;
    struct sampling sampling;
};

// A model that the engine cannot run is refused by the name of what it lacks. `text` gets the
// config.json that was read; free it whatever is returned.
kvf_status config_read(const char *folder, struct config *config, struct buffer *text);

#endif
