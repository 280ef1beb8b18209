// The arithmetic is in float where transformers' is: a position multiplies every last bit.
#include "engine/checkpoint/rope.h"

#include <math.h>
#include <string.h>

#include "base/status.h"
#include "engine/checkpoint/settings.h"

#define DEFAULT_THETA 10000.0F
#define TURN ((float)(2 * M_PI))
#define LONGEST_CONTEXT 0x1p24F // positions are floats

struct scaling {
    const json_t *settings;
    uint32_t pair_count;
    uint32_t trained_tokens;
    float theta;
    float factor;
};

// Waves that fit often into the trained context are kept, long ones stretched, the rest blended.
static kvf_status scale_llama3(const struct scaling *scaling, struct rope *rope)
{
    float few = 0;
    float many = 0;
    TRY(setting_number(scaling->settings, "low_freq_factor", &few));
    TRY(setting_number(scaling->settings, "high_freq_factor", &many));
    if (few == 0 || many < few) {
        return FAIL(KVF_CORRUPT, "low_freq_factor must be above 0, and high_freq_factor no less");
    }
    for (uint32_t i = 0; i < scaling->pair_count; i++) {
        float plain = rope->frequencies[i];
        float turns = (float)scaling->trained_tokens / (TURN / plain);
        float kept = turns >= many ? 1 : turns <= few ? 0 : (turns - few) / (many - few);
        rope->frequencies[i] = (1 - kept) * plain / scaling->factor + kept * plain;
    }
    return KVF_OK;
}

// The pair whose wave makes this many turns in the trained context.
static float pair_with_turns(const struct scaling *scaling, float turns)
{
    return (float)(scaling->pair_count * log(scaling->trained_tokens / (2 * M_PI * turns)) /
                   log((double)scaling->theta));
}

static float yarn_gain(float factor, float weight)
{
    return factor > 1 ? 0.1F * weight * logf(factor) + 1 : 1;
}

static kvf_status scale_yarn(const struct scaling *scaling, struct rope *rope)
{
    float many = 0;
    float few = 0;
    float weight = 0;
    float all_weight = 0;
    bool truncates = true;
    TRY(setting_number(scaling->settings, "beta_fast", &many));
    TRY(setting_number(scaling->settings, "beta_slow", &few));
    TRY(setting_number(scaling->settings, "mscale", &weight));
    TRY(setting_number(scaling->settings, "mscale_all_dim", &all_weight));
    TRY(setting_switch(scaling->settings, "truncate", &truncates));
    rope->scale = weight > 0 && all_weight > 0
                      ? yarn_gain(scaling->factor, weight) / yarn_gain(scaling->factor, all_weight)
                      : yarn_gain(scaling->factor, 1);
    TRY(setting_number(scaling->settings, "attention_factor", &rope->scale));
    rope->latent_score_gain = powf(yarn_gain(scaling->factor, all_weight), 2);

    float first = pair_with_turns(scaling, many > 0 ? many : 32);
    float last = pair_with_turns(scaling, few > 0 ? few : 1);
    first = fmaxf(truncates ? floorf(first) : first, 0);
    last = fminf(truncates ? ceilf(last) : last, (float)(2 * scaling->pair_count - 1));
    float span = last == first ? 0.001F : last - first;
    for (uint32_t i = 0; i < scaling->pair_count; i++) {
        float plain = rope->frequencies[i];
        float kept = 1 - fminf(fmaxf(((float)i - first) / span, 0), 1);
        rope->frequencies[i] = plain / scaling->factor * (1 - kept) + plain * kept;
    }
    return KVF_OK;
}

// transformers 4 writes rope_theta and rope_scaling; transformers 5 puts both in rope_parameters.
static kvf_status read_scaling(const json_t *config, struct scaling *scaling, const char **type)
{
    const json_t *old = setting(config, "rope_scaling");
    old = json_is_object(old) && json_object_size(old) == 0 ? NULL : old;
    const json_t *settings = old ? old : setting(config, "rope_parameters");
    if (settings && !json_is_object(settings)) {
        return FAIL(KVF_CORRUPT, "%s must be an object", old ? "rope_scaling" : "rope_parameters");
    }
    if (setting(settings, "full_attention") || setting(settings, "sliding_attention")) {
        return FAIL(KVF_UNSUPPORTED, "rope_parameters for each type of layer are not supported");
    }
    scaling->settings = settings;
    float rotated = 1;
    const json_t *by_precedence[] = {config, settings};
    for (size_t i = 0; i < COUNT_OF(by_precedence); i++) {
        TRY(setting_number(by_precedence[i], "rope_theta", &scaling->theta));
        TRY(setting_number(by_precedence[i], "partial_rotary_factor", &rotated));
    }
    TRY(setting_size(settings, "original_max_position_embeddings", &scaling->trained_tokens));
    TRY(setting_size(config, "original_max_position_embeddings", &scaling->trained_tokens));
    TRY(setting_number(settings, "factor", &scaling->factor));
    TRY(setting_text(settings, "type", type));
    TRY(setting_text(settings, "rope_type", type));
    if (rotated != 1) {
        return FAIL(KVF_UNSUPPORTED, "a partial_rotary_factor of %g is not supported", rotated);
    }
    return scaling->theta > 1 ? KVF_OK : FAIL(KVF_CORRUPT, "rope_theta must be above 1");
}

kvf_status rope_read(const json_t *config, uint32_t head_dim, uint32_t *context_tokens,
                     struct rope *rope)
{
    struct scaling scaling = {NULL, head_dim / 2, *context_tokens, DEFAULT_THETA, 0};
    const char *type = "default";
    TRY(read_scaling(config, &scaling, &type));
    rope->scale = 1;
    rope->latent_score_gain = 1;
    for (uint32_t i = 0; i < scaling.pair_count; i++) {
        rope->frequencies[i] = 1 / powf(scaling.theta, (float)(2 * i) / (float)head_dim);
    }
    if (strcmp(type, "default") == 0) {
        return KVF_OK;
    }
    if (strcmp(type, "yarn") == 0) {
        float trained = (float)scaling.trained_tokens;
        scaling.factor = scaling.factor > 0 ? scaling.factor : (float)*context_tokens / trained;
        uint32_t stretched = (uint32_t)fminf(trained * scaling.factor, LONGEST_CONTEXT);
        *context_tokens = MAX(*context_tokens, stretched);
        return scale_yarn(&scaling, rope);
    }
    if (strcmp(type, "llama3") != 0 && strcmp(type, "linear") != 0) {
        return FAIL(KVF_UNSUPPORTED,
                    "RoPE of type '%s' is not supported: linear, llama3 and yarn are", type);
    }
    if (scaling.factor == 0) {
        return FAIL(KVF_CORRUPT, "RoPE of type '%s' needs a factor", type);
    }
    if (strcmp(type, "llama3") == 0) {
        return scale_llama3(&scaling, rope);
    }
    for (uint32_t i = 0; i < scaling.pair_count; i++) {
        rope->frequencies[i] /= scaling.factor;
    }
    return KVF_OK;
}

// transformers 4 gives the sliding layers only a theta, and 5 has parameters for each type.
kvf_status rope_read_by_layer_type(const json_t *config, uint32_t head_dim,
                                   uint32_t *context_tokens, struct rope ropes[MAX_ROPES])
{
    static const char *const types[] = {
        [ROPE_FULL] = "full_attention", [ROPE_SLIDING] = "sliding_attention"};
    static const char *const thetas[] = {
        [ROPE_FULL] = "rope_theta", [ROPE_SLIDING] = "rope_local_base_freq"};
    const json_t *by_type = setting(config, "rope_parameters");
    if (by_type && !setting(by_type, types[ROPE_FULL]) && !setting(by_type, types[ROPE_SLIDING])) {
        return FAIL(KVF_CORRUPT, "rope_parameters must have an object for each type of layer");
    }
    for (size_t i = 0; i < MAX_ROPES; i++) {
        json_t *parameters = setting(by_type, types[i]);
        json_t *theta = setting(parameters, "rope_theta");
        json_t *alone =
            json_pack("{sO*sO*sO*sO*}", "rope_parameters", parameters, "rope_scaling",
                      i == ROPE_FULL ? setting(config, "rope_scaling") : NULL, "rope_theta",
                      theta ? theta : setting(config, thetas[i]), "partial_rotary_factor",
                      setting(config, "partial_rotary_factor"));
        kvf_status status =
            alone ? rope_read(alone, head_dim, context_tokens, &ropes[i]) : FAIL_NO_MEMORY();
        json_decref(alone);
        TRY(status);
    }
    return KVF_OK;
}
