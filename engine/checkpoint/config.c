#include "engine/checkpoint/config.h"

#include <string.h>

#include "base/status.h"
#include "engine/checkpoint/json_file.h"
#include "engine/checkpoint/settings.h"

enum {
    DEFAULT_WINDOW_TOKENS = 4096,
    DEFAULT_FULL_LAYERS = 28,
    MAX_HEADS = 1024,
};

enum windows {
    WINDOWS_NEVER,
    WINDOWS_EVERYWHERE,
    WINDOWS_BY_LAYER,
};

// How a family differs from Llama. The numbers are transformers' defaults; 0 is derived.
static const struct family {
    const char *model_type;
    const char *architecture;
    uint32_t context_tokens;
    uint32_t kv_head_count;
    uint32_t head_dim;
    enum windows windows;
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool has_qkv_bias;
    bool has_qk_norm;
} families[] = {
    {"llama", "LlamaForCausalLM", 2048, .reads_attention_bias = true, .reads_mlp_bias = true},
    {"mistral", "MistralForCausalLM", 131072, .kv_head_count = 8, .windows = WINDOWS_EVERYWHERE},
    {"qwen2", "Qwen2ForCausalLM", 32768, .kv_head_count = 32, .windows = WINDOWS_BY_LAYER,
     .has_qkv_bias = true},
    {"qwen3", "Qwen3ForCausalLM", 32768, .kv_head_count = 32, .head_dim = 128,
     .windows = WINDOWS_BY_LAYER, .reads_attention_bias = true, .has_qk_norm = true},
};

static kvf_status find_family(const json_t *json, const struct family **family)
{
    const char *type = "";
    TRY(setting_text(json, "model_type", &type));
    const char *named = json_string_value(json_array_get(setting(json, "architectures"), 0));
    for (*family = families; *family < families + COUNT_OF(families); (*family)++) {
        if (strcmp(type, (*family)->model_type) == 0 &&
            (!named || strcmp(named, (*family)->architecture) == 0)) {
            return KVF_OK;
        }
    }
    return FAIL(KVF_UNSUPPORTED,
                "the architecture %s%s(model_type '%s') is not supported: the causal language "
                "models of Llama, Mistral, Qwen2 and Qwen3 are",
                named ? named : "", named ? " " : "", type);
}

static kvf_status refuse_variants(const json_t *json)
{
    const json_t *quantisation = setting(json, "quantization_config");
    if (quantisation) {
        const char *method = json_string_value(setting(quantisation, "quant_method"));
        return FAIL(KVF_UNSUPPORTED, "quantisation ('%s') is not supported",
                    method ? method : "quantization_config");
    }
    const char *activation = "silu";
    TRY(setting_text(json, "hidden_act", &activation));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        return FAIL(KVF_UNSUPPORTED, "the hidden_act '%s' is not supported: silu is", activation);
    }
    if (json_is_false(setting(json, "is_causal"))) {
        return FAIL(KVF_UNSUPPORTED, "is_causal is false, and only causal attention is supported");
    }
    return KVF_OK;
}

static kvf_status check_sizes(const struct config *config)
{
    if (config->head_count % config->kv_head_count != 0) {
        return FAIL(KVF_CORRUPT, "num_key_value_heads must divide num_attention_heads");
    }
    if ((config->width | config->mlp_width | config->head_dim) % WIDTH_MULTIPLE != 0) {
        return FAIL(KVF_UNSUPPORTED,
                    "hidden_size, intermediate_size and head_dim must be multiples of %d",
                    WIDTH_MULTIPLE);
    }
    if (config->head_dim > MAX_HEAD_DIM || config->head_count > MAX_HEADS ||
        config->layer_count > MAX_MODEL_LAYERS) {
        return FAIL(KVF_UNSUPPORTED,
                    "head_dim goes up to %d, num_attention_heads to %d and num_hidden_layers to %d",
                    MAX_HEAD_DIM, MAX_HEADS, MAX_MODEL_LAYERS);
    }
    return KVF_OK;
}

static kvf_status read_sizes(const json_t *json, const struct family *family, struct config *config)
{
    TRY(setting_size(json, "vocab_size", &config->vocabulary_size));
    TRY(setting_size(json, "hidden_size", &config->width));
    TRY(setting_size(json, "intermediate_size", &config->mlp_width));
    TRY(setting_size(json, "num_hidden_layers", &config->layer_count));
    TRY(setting_size(json, "num_attention_heads", &config->head_count));
    bool has_default = family->kv_head_count > 0 && !json_object_get(json, "num_key_value_heads");
    config->kv_head_count = has_default ? family->kv_head_count : config->head_count;
    config->head_dim = family->head_dim ? family->head_dim : config->width / config->head_count;
    config->context_tokens = family->context_tokens;
    TRY(setting_size(json, "num_key_value_heads", &config->kv_head_count));
    TRY(setting_size(json, "head_dim", &config->head_dim));
    TRY(setting_size(json, "max_position_embeddings", &config->context_tokens));
    return check_sizes(config);
}

static kvf_status read_windows(const json_t *json, enum windows windows, struct config *config)
{
    const json_t *types = setting(json, "layer_types");
    bool slides = windows == WINDOWS_EVERYWHERE;
    uint32_t full_count = 0;
    if (windows == WINDOWS_BY_LAYER) {
        full_count = DEFAULT_FULL_LAYERS;
        TRY(setting_switch(json, "use_sliding_window", &slides));
        TRY(setting_count(json, "max_window_layers", &full_count));
    }
    uint32_t window_tokens = 0;
    if (slides && !json_is_null(json_object_get(json, "sliding_window"))) {
        window_tokens = DEFAULT_WINDOW_TOKENS;
        TRY(setting_size(json, "sliding_window", &window_tokens));
    }
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        const char *type = layer >= full_count ? "sliding_attention" : "full_attention";
        if (types) {
            type = json_string_value(json_array_get(types, layer));
        }
        if (type && strcmp(type, "sliding_attention") == 0) {
            config->window_tokens[layer] = window_tokens;
        } else if (!type || strcmp(type, "full_attention") != 0) {
            return FAIL(KVF_UNSUPPORTED,
                        "layer_types has '%s' for layer %u, which is not supported",
                        type ? type : "", layer);
        }
    }
    return KVF_OK;
}

// An id outside the vocabulary can never be drawn.
static kvf_status add_eos_tokens(const json_t *json, struct config *config)
{
    const json_t *given = setting(json, "eos_token_id");
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(given) ? json_array_get(given, i) : given;
        if (!json_is_number(id) || config->eos_count == MAX_EOS_TOKENS) {
            return FAIL(KVF_CORRUPT, "eos_token_id must be an id, or a list of at most %d",
                        MAX_EOS_TOKENS / 2);
        }
        if (json_number_value(id) >= 0 && json_number_value(id) < config->vocabulary_size) {
            config->eos_tokens[config->eos_count++] = (uint32_t)json_number_value(id);
        }
    }
    return KVF_OK;
}

static kvf_status read_model(const json_t *json, struct config *config)
{
    const struct family *family = NULL;
    TRY(find_family(json, &family));
    TRY(refuse_variants(json));
    TRY(read_sizes(json, family, config));
    TRY(read_windows(json, family->windows, config));
    TRY(rope_read(json, config->head_dim, &config->context_tokens, &config->rope));
    TRY(setting_number(json, "rms_norm_eps", &config->norm_epsilon));
    TRY(setting_switch(json, "tie_word_embeddings", &config->ties_embeddings));
    if (family->reads_attention_bias) {
        TRY(setting_switch(json, "attention_bias", &config->has_output_bias));
    }
    if (family->reads_mlp_bias) {
        TRY(setting_switch(json, "mlp_bias", &config->has_mlp_bias));
    }
    config->has_qkv_bias = family->has_qkv_bias || config->has_output_bias;
    config->has_qk_norm = family->has_qk_norm;

    const char *dtype = "";
    TRY(setting_text(json, "torch_dtype", &dtype));
    TRY(setting_text(json, "dtype", &dtype));
    config->names_dtype = dtype_from_name(dtype, &config->dtype);
    return add_eos_tokens(json, config);
}

static kvf_status read_generation(const json_t *json, struct config *config)
{
    struct sampling *sampling = &config->sampling;
    TRY(setting_number(json, "temperature", &sampling->temperature));
    TRY(setting_number(json, "top_p", &sampling->top_p));
    TRY(setting_number(json, "min_p", &sampling->min_p));
    TRY(setting_number(json, "repetition_penalty", &sampling->repetition_penalty));
    if (json_number_value(setting(json, "top_k")) >= 0) { // vLLM's "all" is -1
        TRY(setting_count(json, "top_k", &sampling->top_k));
    }
    if (sampling->top_p == 0 || sampling->top_p > 1 || sampling->min_p > 1 ||
        sampling->repetition_penalty == 0) {
        return FAIL(KVF_CORRUPT, "top_p, min_p or repetition_penalty is out of range");
    }
    return add_eos_tokens(json, config);
}

static kvf_status read_file(const char *folder, const char *name, struct buffer *text,
                            struct config *config,
                            kvf_status (*read)(const json_t *, struct config *))
{
    json_t *json = NULL;
    TRY(json_file_read_with_text(folder, name, &json, text));
    kvf_status status = read(json, config);
    json_decref(json);
    return status == KVF_OK ? KVF_OK : FAIL(status, "%s/%s: %s", folder, name, kvf_last_error());
}

kvf_status config_read(const char *folder, struct config *config, struct buffer *text)
{
    *config = (struct config){
        .norm_epsilon = 1e-6F,
        .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
    };
    TRY(read_file(folder, "config.json", text, config, read_model));
    struct buffer generation = {0};
    kvf_status status =
        read_file(folder, "generation_config.json", &generation, config, read_generation);
    buffer_free(&generation);
    return status == KVF_MISS ? KVF_OK : status;
}
