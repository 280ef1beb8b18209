#include "engine/api/logprobs.h"

#define LOWEST_LOGPROB (-9999.0) // OpenAI's stand-in for minus infinity, which JSON lacks

static json_t *number_of(float logprob)
{
    return json_real(logprob > LOWEST_LOGPROB ? MIN(logprob, 0) : LOWEST_LOGPROB);
}

static const char *bytes_of(const struct tokenizer *tokenizer, uint32_t token, size_t *size_bytes)
{
    *size_bytes = 0;
    return tokenizer ? tokenizer_bytes(tokenizer, token, size_bytes) : NULL;
}

// Its text; or "bytes:\xe2\x82" for part of a character; or "token_id:7" if it has no bytes.
static json_t *name_of(const struct tokenizer *tokenizer, uint32_t token)
{
    size_t size_bytes = 0;
    const char *bytes = bytes_of(tokenizer, token, &size_bytes);
    if (size_bytes == 0) {
        return json_sprintf("token_id:%u", token);
    }
    json_t *name = json_stringn(bytes, size_bytes);
    if (name) {
        return name;
    }
    struct buffer escaped = {0};
    buffer_printf(&escaped, "bytes:");
    for (size_t i = 0; i < size_bytes; i++) {
        buffer_printf(&escaped, "\\x%02x", (uint8_t)bytes[i]);
    }
    name = escaped.failed ? NULL : json_string(escaped.data);
    buffer_free(&escaped);
    return name;
}

static json_t *chat_entry(const struct tokenizer *tokenizer, uint32_t token, float logprob)
{
    size_t size_bytes = 0;
    const char *bytes = bytes_of(tokenizer, token, &size_bytes);
    json_t *numbers = json_array();
    for (size_t i = 0; i < size_bytes; i++) {
        numbers = with_item(numbers, json_integer((uint8_t)bytes[i]));
    }
    return json_pack("{s:o, s:o, s:o}", "token", name_of(tokenizer, token), "logprob",
                     number_of(logprob), "bytes", numbers);
}

static json_t *chat_logprobs(const struct choice *choice)
{
    const struct tokenizer *tokenizer = choice->detokenizer.tokenizer;
    const struct scored_token *scores = choice->scores.data;
    json_t *content = json_array();
    for (size_t i = 0; i < BUFFER_COUNT(choice->scores, struct scored_token); i++) {
        const struct drawn *drawn = &scores[i].drawn;
        json_t *top = json_array();
        for (uint32_t rank = 0; rank < choice->request->sampling.top_count; rank++) {
            top = with_item(
                top, chat_entry(tokenizer, drawn->top_tokens[rank], drawn->top_logprobs[rank]));
        }
        json_t *entry = chat_entry(tokenizer, drawn->token, drawn->logprob);
        content = with_item(content, with_member(entry, "top_logprobs", top));
    }
    return json_pack("{s:o}", "content", content);
}

// Two tokens may have one text, such as a letter and its byte. The first to be named keeps it.
static json_t *with_candidate(json_t *top, const struct tokenizer *tokenizer, uint32_t token,
                              float logprob)
{
    json_t *name = name_of(tokenizer, token);
    if (json_object_getn(top, json_string_value(name), json_string_length(name))) {
        json_decref(name);
        name = json_sprintf("token_id:%u", token);
    }
    if (json_object_setn_new(top, json_string_value(name), json_string_length(name),
                             number_of(logprob)) != 0) {
        json_decref(top);
        top = NULL;
    }
    json_decref(name);
    return top;
}

// The likeliest tokens, and the drawn one if it is not among them.
static json_t *candidates(const struct choice *choice, const struct drawn *drawn)
{
    const struct tokenizer *tokenizer = choice->detokenizer.tokenizer;
    json_t *top = json_object();
    bool has_drawn = false;
    for (uint32_t rank = 0; rank < choice->request->sampling.top_count; rank++) {
        top = with_candidate(top, tokenizer, drawn->top_tokens[rank], drawn->top_logprobs[rank]);
        has_drawn |= drawn->top_tokens[rank] == drawn->token;
    }
    return has_drawn ? top : with_candidate(top, tokenizer, drawn->token, drawn->logprob);
}

static json_t *completion_logprobs(const struct choice *choice)
{
    const struct scored_token *scores = choice->scores.data;
    json_t *names = json_array();
    json_t *numbers = json_array();
    json_t *tops = json_array();
    json_t *offsets = json_array();
    for (size_t i = 0; i < BUFFER_COUNT(choice->scores, struct scored_token); i++) {
        const struct drawn *drawn = &scores[i].drawn;
        names = with_item(names, name_of(choice->detokenizer.tokenizer, drawn->token));
        numbers = with_item(numbers, number_of(drawn->logprob));
        tops = with_item(tops, candidates(choice, drawn));
        offsets = with_item(offsets, json_integer(scores[i].text_offset));
    }
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", names, "token_logprobs", numbers,
                     "top_logprobs", tops, "text_offset", offsets);
}

json_t *logprobs_to_json(const struct choice *choice)
{
    if (!choice->request->sampling.wants_logprobs) {
        return json_null();
    }
    return choice->request->kind == REQUEST_CHAT ? chat_logprobs(choice)
                                                 : completion_logprobs(choice);
}
