#include "engine/checkpoint/family.h"

#include <string.h>

#include "base/status.h"
#include "base/util.h"
#include "engine/checkpoint/settings.h"

static const struct family families[] = {
    {
        "llama",
        "LlamaForCausalLM",
        .reads_attention_bias = true,
        .reads_mlp_bias = true,
        .defaults = {{"max_position_embeddings", 2048}},
    },
    {
        "mistral",
        "MistralForCausalLM",
        .windows = WINDOWS_EVERYWHERE,
        .defaults = {{"max_position_embeddings", 131072}, {"num_key_value_heads", 8}},
    },
    {
        "qwen2",
        "Qwen2ForCausalLM",
        .windows = WINDOWS_IN_LATE_LAYERS,
        .has_qkv_bias = true,
        .defaults = {{"max_position_embeddings", 32768}, {"num_key_value_heads", 32}},
    },
    {
        "qwen3",
        "Qwen3ForCausalLM",
        .windows = WINDOWS_IN_LATE_LAYERS,
        .reads_attention_bias = true,
        .has_qk_norm = true,
        .defaults = {{"max_position_embeddings", 32768},
                     {"num_key_value_heads", 32},
                     {"head_dim", 128}},
    },
    {
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gemma3",
        "Gemma3ForConditionalGeneration",
        .windows = WINDOWS_IN_PATTERN,
        .reads_attention_bias = true,
        .has_qk_norm = true,
        .has_gelu = true,
        .has_output_norms = true,
        .has_offset_norms = true,
        .scales_embeddings = true,
        .ties_embeddings = true,
        .defaults = {{"max_position_embeddings", 131072},
                     {"vocab_size", 262208},
                     {"hidden_size", 2304},
                     {"intermediate_size", 9216},
                     {"num_hidden_layers", 26},
                     {"num_attention_heads", 8},
                     {"num_key_value_heads", 4},
                     {"head_dim", 256},
                     {"query_pre_attn_scalar", 256},
                     {"rope_theta", 1e6},
                     {"rope_local_base_freq", 1e4},
                     {"sliding_window_pattern", 6}},
    },
    {
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        .router = ROUTER_SOFTMAX,
        .reads_attention_bias = true,
        .reads_mlp_bias = true,
        .has_latents = true,
        .defaults = {{"max_position_embeddings", 2048},
                     {"n_routed_experts", 64},
                     {"n_shared_experts", 2}},
    },
    {
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        .router = ROUTER_SIGMOID,
        .reads_attention_bias = true,
        .has_latents = true,
        .defaults = {{"max_position_embeddings", 4096},
                     {"n_routed_experts", 256},
                     {"n_shared_experts", 1},
                     {"moe_intermediate_size", 2048},
                     {"first_k_dense_replace", 3},
                     {"num_experts_per_tok", 8},
                     {"n_group", 8},
                     {"topk_group", 4},
                     {"routed_scaling_factor", 2.5}},
    },
};

static kvf_status add_defaults(const struct family *family, const json_t *given, json_t **model)
{
    if (given && !json_is_object(given)) {
        return FAIL(KVF_CORRUPT, "text_config must be an object");
    }
    *model = given ? json_deep_copy(given) : json_object();
    TRY(*model ? KVF_OK : FAIL_NO_MEMORY());
    for (size_t i = 0; i < MAX_FAMILY_DEFAULTS && family->defaults[i].key; i++) {
        struct family_default known = family->defaults[i];
        if (!json_object_get(*model, known.key) &&
            json_object_set_new(*model, known.key, json_real(known.value)) != 0) {
            return FAIL_NO_MEMORY();
        }
    }
    return KVF_OK;
}

static bool is_named(const char *type, const char *architecture, const char *our_type,
                     const char *our_architecture)
{
    return our_type && strcmp(type, our_type) == 0 &&
           (!architecture || strcmp(architecture, our_architecture) == 0);
}

kvf_status family_find(const json_t *json, const struct family **found, json_t **model)
{
    *model = NULL;
    const char *type = "";
    TRY(setting_text(json, "model_type", &type));
    const char *named = json_string_value(json_array_get(setting(json, "architectures"), 0));
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        *found = family;
        if (is_named(type, named, family->model_type, family->architecture)) {
            return add_defaults(family, json, model);
        }
        if (is_named(type, named, family->outer_type, family->outer_architecture)) {
            return add_defaults(family, setting(json, "text_config"), model);
        }
    }
    return FAIL(KVF_UNSUPPORTED,
                "the architecture %s%s(model_type '%s') is not supported: the causal language "
                "models of Llama, Mistral, Qwen2, Qwen3, Gemma 3, DeepSeek-V2 and DeepSeek-V3 are",
                named ? named : "", named ? " " : "", type);
}
