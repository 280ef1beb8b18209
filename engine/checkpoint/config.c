#include "engine/checkpoint/config.h"

#include <math.h>
#include <string.h>

#include "base/status.h"
#include "engine/checkpoint/deepseek.h"
#include "engine/checkpoint/family.h"
#include "engine/checkpoint/json_file.h"
#include "engine/checkpoint/settings.h"

enum {
    DEFAULT_WINDOW_TOKENS = 4096,
    DEFAULT_FULL_LAYERS = 28,
    MAX_HEADS = 1024,
};

static kvf_status refuse_quantisation(const json_t *json)
{
    const json_t *quantisation = setting(json, "quantization_config");
    if (quantisation) {
        const char *method = json_string_value(setting(quantisation, "quant_method"));
        return FAIL(KVF_UNSUPPORTED, "quantisation ('%s') is not supported",
                    method ? method : "quantization_config");
    }
    return KVF_OK;
}

static kvf_status check_activation(const json_t *json, bool has_gelu)
{
    const char *key = has_gelu ? "hidden_activation" : "hidden_act";
    const char *usual = has_gelu ? "gelu_pytorch_tanh" : "silu";
    const char *given = usual;
    TRY(setting_text(json, key, &given));
    if (strcmp(given, usual) != 0 && strcmp(given, has_gelu ? "gelu_new" : "swish") != 0) {
        return FAIL(KVF_UNSUPPORTED, "the %s '%s' is not supported: %s is", key, given, usual);
    }
    return KVF_OK;
}

static kvf_status refuse_variants(const json_t *json, const struct family *family)
{
    TRY(refuse_quantisation(json));
    TRY(check_activation(json, family->has_gelu));
    if (json_is_false(setting(json, "is_causal"))) {
        return FAIL(KVF_UNSUPPORTED, "is_causal is false, and only causal attention is supported");
    }
    const json_t *bidirectional = setting(json, "use_bidirectional_attention");
    if (bidirectional && !json_is_false(bidirectional)) {
        return FAIL(KVF_UNSUPPORTED,
                    "use_bidirectional_attention is set, and only causal attention is supported");
    }
    static const char *const caps[] = {"attn_logit_softcapping", "final_logit_softcapping"};
    for (size_t i = 0; i < COUNT_OF(caps); i++) {
        if (setting(json, caps[i])) {
            return FAIL(KVF_UNSUPPORTED, "soft-capping (%s) is not supported", caps[i]);
        }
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
    if (config->rope_dim > MAX_HEAD_DIM || config->head_count > MAX_HEADS ||
        config->layer_count > MAX_MODEL_LAYERS) {
        return FAIL(KVF_UNSUPPORTED,
                    "head_dim goes up to %d, num_attention_heads to %d and num_hidden_layers to %d",
                    MAX_HEAD_DIM, MAX_HEADS, MAX_MODEL_LAYERS);
    }
    return KVF_OK;
}

static kvf_status read_heads(const json_t *json, struct config *config)
{
    config->kv_head_count = config->head_count;
    config->head_dim = config->width / config->head_count;
    TRY(setting_size(json, "num_key_value_heads", &config->kv_head_count));
    TRY(setting_size(json, "head_dim", &config->head_dim));
    config->rope_dim = config->head_dim;
    return KVF_OK;
}

static kvf_status read_sizes(const json_t *json, const struct family *family, struct config *config)
{
    TRY(setting_size(json, "vocab_size", &config->vocabulary_size));
    TRY(setting_size(json, "hidden_size", &config->width));
    TRY(setting_size(json, "intermediate_size", &config->mlp_width));
    TRY(setting_size(json, "num_hidden_layers", &config->layer_count));
    TRY(setting_size(json, "num_attention_heads", &config->head_count));
    TRY(setting_size(json, "max_position_embeddings", &config->context_tokens));
    TRY(family->has_latents ? deepseek_read_latents(json, config) : read_heads(json, config));
    TRY(check_sizes(config));
    return family->router != ROUTER_NONE ? deepseek_read_experts(json, family->router, config)
                                         : KVF_OK;
}

// The layers that slide unless layer_types says otherwise, and their window.
struct window_rule {
    uint32_t tokens;
    uint32_t first_layer;
    uint32_t period; // the last of every run this long has full attention; 0: none
};

static kvf_status read_window_rule(const json_t *json, enum windows windows,
                                   struct window_rule *rule)
{
    *rule = (struct window_rule){0};
    bool slides = windows == WINDOWS_EVERYWHERE || windows == WINDOWS_IN_PATTERN;
    if (windows == WINDOWS_IN_LATE_LAYERS) {
        rule->first_layer = DEFAULT_FULL_LAYERS;
        TRY(setting_switch(json, "use_sliding_window", &slides));
        TRY(setting_count(json, "max_window_layers", &rule->first_layer));
    }
    if (windows == WINDOWS_IN_PATTERN && !setting(json, "layer_types")) {
        TRY(setting_size(json, "sliding_window_pattern", &rule->period));
    }
    if (slides && !json_is_null(json_object_get(json, "sliding_window"))) {
        rule->tokens = DEFAULT_WINDOW_TOKENS;
        TRY(setting_size(json, "sliding_window", &rule->tokens));
    }
    return KVF_OK;
}

static kvf_status read_windows(const json_t *json, enum windows windows, struct config *config)
{
    struct window_rule rule;
    TRY(read_window_rule(json, windows, &rule));
    const json_t *types = setting(json, "layer_types");
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        bool slides =
            layer >= rule.first_layer && (rule.period == 0 || (layer + 1) % rule.period != 0);
        const char *type = slides ? "sliding_attention" : "full_attention";
        if (types) {
            type = json_string_value(json_array_get(types, layer));
        }
        if (type && strcmp(type, "sliding_attention") == 0) {
            config->window_tokens[layer] = rule.tokens;
            config->layer_ropes[layer] = windows == WINDOWS_IN_PATTERN ? ROPE_SLIDING : ROPE_FULL;
        } else if (!type || strcmp(type, "full_attention") != 0) {
            return FAIL(KVF_UNSUPPORTED,
                        "layer_types has '%s' for layer %u, which is not supported",
                        type ? type : "", layer);
        }
    }
    return KVF_OK;
}

// A factor can be in range and still overflow what is made of it, and every logit would be NaN.
static kvf_status check_ropes(const struct config *config)
{
    bool is_finite = isfinite(config->score_scale);
    for (uint32_t i = 0; i < config->rope_count; i++) {
        is_finite &= isfinite(config->ropes[i].scale) != 0;
        for (uint32_t pair = 0; pair < config->rope_dim / 2; pair++) {
            is_finite &= isfinite(config->ropes[i].frequencies[pair]) != 0;
        }
    }
    return is_finite ? KVF_OK : FAIL(KVF_CORRUPT, "a factor of RoPE's scaling is out of range");
}

static kvf_status read_attention(const json_t *json, const struct family *family,
                                 struct config *config)
{
    TRY(read_windows(json, family->windows, config));
    uint32_t scored_dim = config->latent.plain_dim + config->rope_dim;
    if (family->windows == WINDOWS_IN_PATTERN) {
        config->rope_count = MAX_ROPES;
        TRY(rope_read_by_layer_type(json, config->rope_dim, &config->context_tokens,
                                    config->ropes));
        TRY(setting_size(json, "query_pre_attn_scalar", &scored_dim));
    } else {
        config->rope_count = 1;
        TRY(rope_read(json, config->rope_dim, &config->context_tokens, config->ropes));
    }
    float gain = family->has_latents ? config->ropes->latent_score_gain : 1;
    config->score_scale = gain / sqrtf((float)scored_dim);
    TRY(check_ropes(config));
    if (family->reads_attention_bias) {
        TRY(setting_switch(json, "attention_bias", &config->has_output_bias));
    }
    config->has_qkv_bias = family->has_qkv_bias || config->has_output_bias;
    config->has_qk_norm = family->has_qk_norm;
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

static kvf_status read_layers(const json_t *json, const struct family *family,
                              struct config *config)
{
    TRY(refuse_variants(json, family));
    TRY(read_sizes(json, family, config));
    TRY(read_attention(json, family, config));
    TRY(setting_number(json, "rms_norm_eps", &config->norm_epsilon));
    if (family->reads_mlp_bias) {
        TRY(setting_switch(json, "mlp_bias", &config->has_mlp_bias));
    }
    config->norm_offset = family->has_offset_norms ? 1 : 0;
    config->has_output_norms = family->has_output_norms;
    config->has_gelu = family->has_gelu;
    config->scales_embeddings = family->scales_embeddings;
    config->ties_embeddings = family->ties_embeddings;
    return KVF_OK;
}

// What is said of the whole checkpoint overrules what is said of its language model.
static kvf_status read_checkpoint(const json_t *whole, const json_t *model, struct config *config)
{
    TRY(refuse_quantisation(whole));
    TRY(setting_switch(whole, "tie_word_embeddings", &config->ties_embeddings));
    const char *dtype = "";
    const json_t *by_precedence[] = {model, whole};
    for (size_t i = 0; i < COUNT_OF(by_precedence); i++) {
        TRY(setting_text(by_precedence[i], "torch_dtype", &dtype));
        TRY(setting_text(by_precedence[i], "dtype", &dtype));
    }
    config->names_dtype = dtype_from_name(dtype, &config->dtype);
    return add_eos_tokens(setting(whole, "eos_token_id") ? whole : model, config);
}

static kvf_status read_model(const json_t *json, struct config *config)
{
    const struct family *family = NULL;
    json_t *model = NULL;
    kvf_status status = family_find(json, &family, &model);
    status = status == KVF_OK ? read_layers(model, family, config) : status;
    status = status == KVF_OK ? read_checkpoint(json, model, config) : status;
    json_decref(model);
    return status;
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
