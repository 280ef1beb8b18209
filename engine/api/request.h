// What a body asks for: parsed, checked, rendered and tokenized. Any thread may do that.
#ifndef KVFERRY_ENGINE_API_REQUEST_H
#define KVFERRY_ENGINE_API_REQUEST_H

#include "engine/api/fields.h"
#include "engine/api/stops.h"
#include "engine/engine.h"
#include "engine/template/chat.h"
#include "engine/tokenizer/tokenizer.h"

enum {
    MAX_N = 128,
    MAX_CHOICES = 1024,       // prompts times n
    MAX_LISTED_TOKENS = 1024, // in logit_bias, and in stop_token_ids
    MAX_SALT_BYTES = 1024
};

// Immutable.
struct served_model {
    const char *name;
    struct engine_facts facts;
    const struct tokenizer *tokenizer; // or NULL
    const struct chat_template *chat;  // or NULL
};

enum request_kind {
    REQUEST_COMPLETION,
    REQUEST_CHAT,
    REQUEST_TOKENIZE,
    REQUEST_DETOKENIZE,
};

struct prompt {
    struct buffer tokens; // of uint32_t
    struct buffer text;   // only to be echoed, or for REQUEST_DETOKENIZE
    uint32_t max_tokens;
};

struct request {
    enum request_kind kind;
    struct prompt *prompts;
    size_t prompt_count;
    uint32_t n;

    struct sampling sampling;
    bool has_seed;
    struct buffer biases;      // of struct token_bias
    struct buffer stop_tokens; // of uint32_t
    struct stops stops;
    uint32_t min_tokens;
    bool ignores_eos;
    int32_t priority;
    char *cache_salt;       // or NULL
    struct handoff handoff; // of the first prompt; the others count on from its id
    size_t handoff_count;   // one for each prompt, even if those could not be read

    bool streams;
    bool streams_usage;
    bool streams_usage_always;
    bool echoes;
    bool keeps_special;
    bool returns_token_ids;
    bool parses_calls;
    bool ends_at_first_call;
};

// Fills a request that has only its `kind`, or sets the problem. Free the request either way.
void request_read(struct request *request, const struct served_model *model, const char *body,
                  size_t body_bytes, struct problem *problem);
void request_free(struct request *request);

// Sets the problem unless `name` is the model's.
void check_model_name(const struct served_model *model, const char *name, struct problem *problem);

#endif
