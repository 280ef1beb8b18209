#include "engine/api/prompts.h"

#include <stdlib.h>

bool make_prompts(struct request *request, size_t count, struct problem *problem)
{
    if (problem->kind != PROBLEM_NONE) {
        return false;
    }
    request->prompts = calloc(count, sizeof *request->prompts);
    if (!request->prompts) {
        problem_set_no_memory(problem);
        return false;
    }
    request->prompt_count = count;
    return true;
}

static bool has_tokenizer(const struct served_model *model, const char *name,
                          struct problem *problem)
{
    if (!model->tokenizer) {
        problem_set(problem, PROBLEM_UNSUPPORTED, name,
                    "needs a tokenizer, and this server has none: it takes and gives token ids");
    }
    return model->tokenizer != NULL;
}

void tokenize_prompt(struct prompt *prompt, const struct served_model *model, const char *text,
                     size_t size_bytes, bool add_special, const char *name, struct problem *problem)
{
    if (!has_tokenizer(model, name, problem)) {
        return;
    }
    kvf_status status = tokenizer_encode(model->tokenizer, size_bytes > 0 ? text : "", size_bytes,
                                         add_special, &prompt->tokens);
    if (status == KVF_NO_MEMORY || prompt->tokens.failed) {
        problem_set_no_memory(problem);
    } else if (status != KVF_OK) {
        problem_set(problem, PROBLEM_BAD_VALUE, name, "cannot be tokenized: %s", kvf_last_error());
    }
    // A tokenizer may have added tokens for which the model has no embedding.
    const uint32_t *tokens = prompt->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(prompt->tokens, uint32_t); i++) {
        if (tokens[i] >= model->facts.vocabulary_size) {
            problem_set(problem, PROBLEM_BAD_VALUE, name,
                        "spells token %u, but the model's ids end at %u", tokens[i],
                        model->facts.vocabulary_size - 1);
            return;
        }
    }
}

static void spell(struct prompt *prompt, const struct tokenizer *tokenizer, bool keeps_special)
{
    struct detokenizer stream = {.tokenizer = tokenizer, .keeps_special = keeps_special};
    const uint32_t *tokens = prompt->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(prompt->tokens, uint32_t); i++) {
        detokenizer_push(&stream, tokens[i], &prompt->text);
    }
    detokenizer_finish(&stream, &prompt->text);
}

static void read_prompt(const struct request *request, struct prompt *prompt,
                        const struct served_model *model, const json_t *value, bool add_special,
                        const char *name, struct problem *problem)
{
    if (json_is_string(value)) {
        const char *text = json_string_value(value);
        size_t size_bytes = json_string_length(value);
        tokenize_prompt(prompt, model, text, size_bytes, add_special, name, problem);
        buffer_append(&prompt->text, text, request->echoes ? size_bytes : 0);
    } else if (json_is_array(value)) {
        read_token_ids(value, name, model->facts.vocabulary_size, &prompt->tokens, problem);
        if (request->echoes && has_tokenizer(model, "echo", problem)) {
            spell(prompt, model->tokenizer, request->keeps_special);
        }
    } else {
        problem_set(problem, PROBLEM_BAD_TYPE, name, "must be a string or an array of token ids");
    }
    if (prompt->text.failed) {
        problem_set_no_memory(problem);
    }
}

bool is_prompt_list(const json_t *prompt)
{
    const json_t *first = json_array_get(prompt, 0);
    return json_is_string(first) || json_is_array(first);
}

void read_prompts(struct request *request, const struct served_model *model, struct fields *fields)
{
    struct problem *problem = fields->problem;
    bool add_special = field_bool(fields, "add_special_tokens", true);
    json_t *value = request->kind == REQUEST_TOKENIZE
                        ? field_required(fields, "prompt", JSON_STRING)
                        : field_any(fields, "prompt");
    if (!value) {
        problem_set(problem, PROBLEM_MISSING, "prompt", "is required");
    }
    fields_refuse_rest(fields);
    bool is_list = is_prompt_list(value);
    size_t count = is_list ? json_array_size(value) : 1;
    if (count * request->n > MAX_CHOICES) {
        problem_set(problem, PROBLEM_BAD_VALUE, "prompt",
                    "has %zu prompts and 'n' is %u, but a request may have at most %d choices",
                    count, request->n, MAX_CHOICES);
    }
    if (!make_prompts(request, count, problem)) {
        return;
    }
    for (size_t i = 0; i < count && problem->kind == PROBLEM_NONE; i++) {
        read_prompt(request, &request->prompts[i], model,
                    is_list ? json_array_get(value, i) : value, add_special,
                    is_list ? field_name_format("prompt[%zu]", i).text : "prompt", problem);
    }
}

void read_tokens_to_spell(struct request *request, const struct served_model *model,
                          struct fields *fields)
{
    struct problem *problem = fields->problem;
    json_t *tokens = field_required(fields, "tokens", JSON_ARRAY);
    fields_refuse_rest(fields);
    if (!has_tokenizer(model, "tokens", problem) || !make_prompts(request, 1, problem)) {
        return;
    }
    struct prompt *prompt = request->prompts;
    read_token_ids(tokens, "tokens", model->facts.vocabulary_size, &prompt->tokens, problem);
    spell(prompt, model->tokenizer, true);
    if (prompt->text.failed) {
        problem_set_no_memory(problem);
    }
}
