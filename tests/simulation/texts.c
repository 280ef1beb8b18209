#include "tests/simulation/texts.h"

#include <stdio.h>

#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

// In each bfloat16 of a word: the bits that vary, and an exponent from which they stray little.
#define VARYING_BITS 0x81ff81ff81ff81ffU
#define USUAL_EXPONENTS 0x3c003c003c003c00U

static struct text text_of_topic(uint32_t topic)
{
    uint64_t bits = mix_bits(topic);
    return (struct text){.model = bits % MODELS,
                         .tenant = (bits >> 8) % TENANTS,
                         .is_salted = bits >> 16 & 1,
                         .topic = topic,
                         .length = MAX_TOKENS};
}

// A few lengths come again and again, so that tails hit too.
struct text text_draw(void)
{
    static const uint32_t lengths[] = {5, 32, 41, 64, 90, 112, MAX_TOKENS, MAX_TOKENS};
    struct text text = text_of_topic((uint32_t)draw_scaled(1, world.topic_count));
    text.length = lengths[draw_below(COUNT_OF(lengths))];
    return text;
}

struct text text_draw_fresh(void)
{
    static uint32_t count;
    struct text text = text_of_topic(world.topic_count + ++count);
    text.length = (uint32_t)draw_between(CHUNK_TOKENS + 1, 3 * CHUNK_TOKENS);
    return text;
}

const char *text_tenant(const struct text *text)
{
    return text->tenant == 0 ? "north" : "south";
}

const char *text_salt(const struct text *text)
{
    return text->is_salted ? "salt" : "";
}

struct text_name text_name(const struct text *text)
{
    struct text_name name;
    snprintf(name.text, sizeof name.text, "model %u/%s/%s/topic %u/%u tokens", text->model,
             text_tenant(text), text_salt(text), text->topic, text->length);
    return name;
}

static void require_no_fault_but_memory(kvf_status status)
{
    REQUIRE(status == KVF_OK || status == KVF_NO_MEMORY, "%s", kvf_last_error());
}

kvf_namespace *namespace_of_model(uint32_t model)
{
    kvf_layer_spec layers[LAYERS];
    for (size_t i = 0; i < LAYERS; i++) {
        layers[i] =
            KVF_INIT(kvf_layer_spec, .head_count = HEADS, .entry_bytes = sizeof(struct entry));
    }
    if (model == 1) {
        layers[LAYERS - 1].attention = KVF_ATTENTION_SLIDING;
        layers[LAYERS - 1].window_tokens = MAX_TOKENS; // so that a hit has all of it
    }
    kvf_namespace_params params =
        KVF_INIT(kvf_namespace_params, .fingerprint = {{1, (uint8_t)model}}, .dtype = "bfloat16",
                 .layers = layers, .layer_count = LAYERS, .chunk_tokens = CHUNK_TOKENS);
    kvf_namespace *space = NULL;
    require_no_fault_but_memory(kvf_namespace_create(&params, &space));
    return space;
}

static uint32_t topic_at(const struct text *text, uint32_t token)
{
    return token < CHUNK_TOKENS && text->topic <= world.topic_count ? 0 : text->topic;
}

kvf_prompt *text_prompt(const struct text *text, kvf_namespace *space)
{
    uint32_t tokens[MAX_TOKENS];
    for (uint32_t i = 0; i < text->length; i++) {
        tokens[i] = topic_at(text, i) * MAX_TOKENS + i;
    }
    kvf_prompt_params params =
        KVF_INIT(kvf_prompt_params, .tenant = text_tenant(text), .salt = text_salt(text));
    kvf_prompt *prompt = NULL;
    kvf_status status = kvf_prompt_create(space, &params, &prompt);
    status = status == KVF_OK ? kvf_prompt_append(prompt, tokens, text->length) : status;
    require_no_fault_but_memory(status);
    if (status != KVF_OK) {
        kvf_prompt_free(prompt);
        return NULL;
    }
    return prompt;
}

// Those of two stamps in three compress, so that shards of one identity differ in size.
struct entry text_entry(const struct text *text, struct place place, uint32_t stamp)
{
    uint64_t origin = (text->model * TENANTS + text->tenant) * 2 + text->is_salted;
    uint64_t cell = (origin * LAYERS + place.layer) * HEADS + place.head;
    uint64_t token = topic_at(text, place.token) * MAX_TOKENS + place.token;
    uint64_t bits = mix_bits(cell << 56 | token << 24 | stamp);
    struct entry entry = {{bits << 32 | stamp}};
    for (size_t i = 1; i < ENTRY_WORDS; i++) {
        uint64_t word = bits * (2 * i + 1);
        entry.words[i] = stamp % 3 == 0 ? word : (word & VARYING_BITS) | USUAL_EXPONENTS;
    }
    return entry;
}
