// config.json and generation_config.json, as the engine reads them and as identity does.
#include <math.h>
#include <stdlib.h>

#include "base/digest.h"
#include "connectors/identity/model_config.h"
#include "engine/checkpoint/config.h"
#include "tests/fuzz/fuzz.h"

// What the kernels rely on.
static void check(const struct config *config)
{
    ASSERT(config->vocabulary_size > 0 && config->width > 0 && config->context_tokens > 0);
    ASSERT(config->layer_count > 0 && config->layer_count <= MAX_MODEL_LAYERS);
    ASSERT(config->head_dim > 0 && config->rope_dim <= MIN(config->head_dim, MAX_HEAD_DIM));
    ASSERT(config->head_count % config->kv_head_count == 0);
    ASSERT(config->experts.layer_count <= config->layer_count);
    ASSERT(isfinite(config->norm_epsilon) && isfinite(config->score_scale));
    for (uint32_t layer = 0; layer < config->layer_count; layer++) {
        ASSERT(config->layer_ropes[layer] < config->rope_count);
    }
    for (const struct rope *rope = config->ropes; rope < config->ropes + config->rope_count;
         rope++) {
        ASSERT(isfinite(rope->scale));
        for (uint32_t i = 0; i < config->rope_dim / 2; i++) {
            ASSERT(isfinite(rope->frequencies[i]));
        }
    }
    for (uint32_t i = 0; i < config->eos_count; i++) {
        ASSERT(config->eos_tokens[i] < config->vocabulary_size);
    }
}

static bool hash(struct input input, bool has_fp8_kv)
{
    char *text = text_of(input);
    json_t *config = NULL;
    bool is_read = is_accepted(model_config_read(text, has_fp8_kv, &config));
    if (is_read) {
        struct hasher hasher = hasher_start("fuzz");
        model_config_hash(config, &hasher);
        hasher_finish(&hasher);
        json_decref(config);
    }
    free(text);
    return is_read;
}

static bool run(struct input input)
{
    struct input model = take_part(&input);
    write_scratch_file("config.json", model);
    write_scratch_file("generation_config.json", input);
    struct config config;
    struct buffer text = {0};
    bool is_sound = is_accepted(config_read(scratch_folder(), &config, &text));
    if (is_sound) {
        check(&config);
    }
    buffer_free(&text);
    return hash(model, model.size % 2) && is_sound;
}

#define SIZES                                                                                      \
    "'vocab_size': 100, 'hidden_size': 64, 'intermediate_size': 128, 'num_hidden_layers': 2,"      \
    "'num_attention_heads': 4, 'num_key_value_heads': 2, 'max_position_embeddings': 512,"

static void sow(void)
{
    SEED(ACCEPTED,
         "{" SIZES "'model_type': 'llama', 'architectures': ['LlamaForCausalLM'], 'mlp_bias': true,"
         "'attention_bias': false, 'torch_dtype': 'bfloat16', 'eos_token_id': [1, 2],"
         "'rms_norm_eps': 1e-5, 'rope_theta': 5e5, 'rope_scaling': {'rope_type': 'llama3',"
         "'factor': 8, 'low_freq_factor': 1, 'high_freq_factor': 4,"
         "'original_max_position_embeddings': 64}, 'tie_word_embeddings': true}",
         "{'temperature': 0.6, 'top_p': 0.9, 'top_k': 20, 'min_p': 0, 'eos_token_id': 3,"
         "'repetition_penalty': 1.1}");
    SEED(ACCEPTED, "{" SIZES "'model_type': 'qwen3', 'head_dim': 32, 'dtype': 'float16',"
                   "'use_sliding_window': true, 'max_window_layers': 1, 'sliding_window': 16,"
                   "'layer_types': ['full_attention', 'sliding_attention'], 'rope_parameters':"
                   "{'type': 'yarn', 'factor': 4.0, 'beta_fast': 32, 'beta_slow': 1, 'mscale': 1,"
                   "'mscale_all_dim': 0.7, 'truncate': false, 'rope_theta': 10000}}");
    SEED(ACCEPTED, "{" SIZES "'model_type': 'mistral', 'sliding_window': null,"
                   "'hidden_act': 'silu', 'rope_scaling': {'type': 'linear', 'factor': 2},"
                   "'text_config': {'partial_rotary_factor': 1.0, 'x': 9007199254740993}}");
    SEED(ACCEPTED, "{'model_type': 'gemma3', 'text_config': {" SIZES "'model_type': 'gemma3_text',"
                   "'head_dim': 16, 'query_pre_attn_scalar': 16, 'sliding_window_pattern': 2,"
                   "'rope_local_base_freq': 1e4, 'hidden_activation': 'gelu_pytorch_tanh'}}");
    SEED(ACCEPTED, "{" SIZES "'model_type': 'deepseek_v3', 'kv_lora_rank': 32, 'q_lora_rank': 32,"
                   "'qk_nope_head_dim': 16, 'qk_rope_head_dim': 16, 'v_head_dim': 16, 'n_group': 2,"
                   "'first_k_dense_replace': 1, 'n_routed_experts': 8, 'n_shared_experts': 1,"
                   "'num_experts_per_tok': 2, 'topk_group': 1, 'moe_intermediate_size': 32,"
                   "'routed_scaling_factor': 2.5, 'norm_topk_prob': true, 'rope_scaling':"
                   "{'type': 'yarn', 'factor': 40, 'mscale_all_dim': 1}}");
    // A finding: its frequencies overflow.
    SEED(REFUSED,
         "{" SIZES "'model_type': 'llama', 'rope_scaling': {'type': 'linear', 'factor': 1e-40}}");
    SEED(REFUSED, "{'model_type': 'qwen2', 'quantization_config': {'quant_method': 'awq'}}");
    SEED(REFUSED, "{'limit': [0, Infinity, -Infinity, NaN], 'most': 1000000000000000000000000}");
}

const struct fuzz_target config_target = {"config", run, sow, .takes_json = true};
