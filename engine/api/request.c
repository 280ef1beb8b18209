#include "engine/api/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "engine/api/handoff_json.h"
#include "engine/api/messages.h"
#include "engine/api/prompts.h"
#include "engine/api/sampling_fields.h"

enum {
    DEFAULT_COMPLETION_TOKENS = 16,
    MAX_UNSTREAMED_TOKENS = 1 << 24,
};

void check_model_name(const struct served_model *model, const char *name, struct problem *problem)
{
    if (strcmp(name, model->name) != 0) {
        problem_set(problem, PROBLEM_NO_MODEL, "model",
                    "is '%.200s', but this server has only '%s'", name, model->name);
    }
}

static void read_scheduling(struct request *request, struct fields *fields)
{
    request->n = (uint32_t)field_integer(fields, "n", 1, MAX_N, 1);
    int64_t best_of = field_integer(fields, "best_of", 1, INT32_MAX, 1);
    if (best_of != 1 && best_of != request->n) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, "best_of",
                    "is not supported: leave it out, or make it equal to 'n'");
    }
    request->priority = (int32_t)field_integer(fields, "priority", INT32_MIN, INT32_MAX, 0);
    const char *salt = field_string(fields, "cache_salt");
    if (!salt) {
        return;
    }
    // An empty salt would share the cache with everyone, which its sender cannot have meant.
    if (!*salt || strlen(salt) > MAX_SALT_BYTES) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, "cache_salt", "must have 1 to %d bytes",
                    MAX_SALT_BYTES);
        return;
    }
    request->cache_salt = strdup(salt);
    if (!request->cache_salt) {
        problem_set_no_memory(fields->problem);
    }
}

static void read_handoff(struct request *request, const struct served_model *model,
                         struct fields *fields)
{
    struct handoff *handoff = &request->handoff;
    handoff_read(field_typed(fields, HANDOFF_FIELD, JSON_OBJECT), handoff, fields->problem);
    if (handoff->role != HANDOFF_NONE && !model->facts.has_store) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, HANDOFF_FIELD,
                    "needs a store, and this server has --no-store");
        handoff->role = HANDOFF_NONE;
    }
    const json_t *prompts = json_object_get(fields->object, "prompt");
    request->handoff_count =
        is_prompt_list(prompts) ? MIN(json_array_size(prompts), MAX_CHOICES) : 1;
}

static void read_presentation(struct request *request, struct fields *fields)
{
    request->streams = field_bool(fields, "stream", false);
    request->keeps_special = !field_bool(fields, "skip_special_tokens", true);
    request->returns_token_ids = field_bool(fields, "return_token_ids", false);
    request->echoes = request->kind == REQUEST_COMPLETION && field_bool(fields, "echo", false);
    if (request->echoes && request->sampling.wants_logprobs) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, "echo",
                    "is not supported together with 'logprobs'");
    }
    struct fields options = {
        .object = field_typed(fields, "stream_options", JSON_OBJECT),
        .path = "stream_options",
        .problem = fields->problem,
    };
    request->streams_usage = field_bool(&options, "include_usage", false);
    request->streams_usage_always = field_bool(&options, "continuous_usage_stats", false);
    fields_refuse_rest(&options);
}

struct length_field {
    const char *name;
    uint32_t value; // 0 if absent
};

static struct length_field read_max_tokens(const struct request *request, struct fields *fields)
{
    struct length_field older = {"max_tokens", 0};
    struct length_field newer = {"max_completion_tokens", 0};
    older.value = (uint32_t)field_integer(fields, older.name, 1, INT32_MAX, 0);
    if (request->kind == REQUEST_CHAT) {
        newer.value = (uint32_t)field_integer(fields, newer.name, 1, INT32_MAX, 0);
    }
    return newer.value > 0 ? newer : older;
}

// How many tokens the answer may have. One with no limit of its own ends where the room does.
static uint32_t fit_in_tiers(const struct engine_facts *facts, const char *name,
                             uint32_t prompt_tokens, uint32_t max_tokens, bool was_asked,
                             struct problem *problem)
{
    if (!facts->find_room || prompt_tokens + max_tokens <= facts->resident_tokens) {
        return max_tokens;
    }
    uint64_t room_bytes = facts->find_room(facts->context, prompt_tokens * facts->token_bytes);
    uint64_t most = MAX(room_bytes / facts->token_bytes, facts->resident_tokens);
    uint32_t least = prompt_tokens + (was_asked ? max_tokens : 1);
    if (least > most && room_bytes == 0) {
        problem_set(problem, PROBLEM_NO_STORE, name,
                    "and its answer come to %u tokens, the KV pool holds %u, and the store, which "
                    "would hold the rest, does not answer",
                    least, facts->resident_tokens);
    } else if (least > most) {
        problem_set(problem, PROBLEM_TOO_LONG, name,
                    "and its answer come to %u tokens, with %s of KV. The KV pool holds %u tokens, "
                    "and the store %s for one request, which is %" PRIu64 " tokens",
                    least, format_size(least * facts->token_bytes).text, facts->resident_tokens,
                    format_size(room_bytes).text, room_bytes / facts->token_bytes);
    }
    return least > most ? max_tokens : (uint32_t)MIN(max_tokens, most - prompt_tokens);
}

static void fit_prompt(const struct request *request, struct prompt *prompt,
                       const struct engine_facts *facts, struct length_field asked,
                       struct problem *problem)
{
    const char *name = request->kind == REQUEST_CHAT ? "messages" : "prompt";
    size_t count = BUFFER_COUNT(prompt->tokens, uint32_t);
    uint32_t max_model_len = facts->max_model_len;
    if (count == 0) {
        problem_set(problem, PROBLEM_BAD_VALUE, name, "must come to at least one token");
        return;
    }
    if (count >= max_model_len) {
        problem_set(problem, PROBLEM_TOO_LONG, name,
                    "comes to %zu tokens, but this model's maximum context length is %u tokens, "
                    "the answer included",
                    count, max_model_len);
        return;
    }
    uint32_t room = max_model_len - (uint32_t)count;
    if (asked.value > room) {
        problem_set(problem, PROBLEM_TOO_LONG, asked.name,
                    "is %u, but this model's maximum context length is %u tokens, and a prompt of "
                    "%zu leaves %u",
                    asked.value, max_model_len, count, room);
        return;
    }
    uint32_t usual = request->kind == REQUEST_CHAT
                         ? room
                         : MIN(room, MAX(request->min_tokens, DEFAULT_COMPLETION_TOKENS));
    prompt->max_tokens =
        fit_in_tiers(facts, name, (uint32_t)count, asked.value > 0 ? asked.value : usual,
                     asked.value > 0, problem);
    if (request->min_tokens > prompt->max_tokens) {
        problem_set(problem, PROBLEM_BAD_VALUE, "min_tokens",
                    "is %u, but the answer may have only %u tokens", request->min_tokens,
                    prompt->max_tokens);
    }
}

// An answer that is not streamed is built in memory.
static void check_answer_size(const struct request *request, struct problem *problem)
{
    const struct sampling *sampling = &request->sampling;
    uint64_t listed = 1 + (sampling->wants_logprobs ? sampling->top_count : 0);
    bool repeats_prompt = request->echoes || request->returns_token_ids;
    uint64_t total = 0;
    for (size_t i = 0; i < request->prompt_count; i++) {
        const struct prompt *prompt = &request->prompts[i];
        total += request->n * (prompt->max_tokens * listed +
                               (repeats_prompt ? BUFFER_COUNT(prompt->tokens, uint32_t) : 0));
    }
    if (!request->streams && total > MAX_UNSTREAMED_TOKENS) {
        problem_set(problem, PROBLEM_BAD_VALUE, "stream",
                    "is needed for an answer that may list %" PRIu64
                    " tokens, more than %d. Or ask for fewer choices, tokens or log probabilities",
                    total, MAX_UNSTREAMED_TOKENS);
    }
}

// The prompt comes last, so that a mistake elsewhere is answered without tokenizing it. A hand-off
// comes first, so that its lease can be ended all the same.
static void read_generation(struct request *request, const struct served_model *model,
                            struct fields *fields)
{
    read_handoff(request, model, fields);
    read_sampling_fields(request, model, fields);
    read_scheduling(request, fields);
    read_presentation(request, fields);
    struct length_field max_tokens = read_max_tokens(request, fields);
    if (request->kind == REQUEST_CHAT) {
        read_messages(request, model, fields);
    } else {
        read_prompts(request, model, fields);
    }
    for (size_t i = 0; i < request->prompt_count; i++) {
        fit_prompt(request, &request->prompts[i], &model->facts, max_tokens, fields->problem);
    }
    check_answer_size(request, fields->problem);
}

void request_read(struct request *request, const struct served_model *model, const char *body,
                  size_t body_bytes, struct problem *problem)
{
    struct fields fields = {.problem = problem};
    if (read_json_object(body, body_bytes, &fields.object) != KVF_OK) {
        problem_set(problem, PROBLEM_BAD_JSON, NULL, "the body is not a valid JSON object: %s",
                    kvf_last_error());
        return;
    }
    const char *name = field_string(&fields, "model");
    if (name) {
        check_model_name(model, name, problem);
    }
    if (request->kind == REQUEST_DETOKENIZE) {
        read_tokens_to_spell(request, model, &fields);
    } else if (request->kind != REQUEST_TOKENIZE) {
        read_generation(request, model, &fields);
    } else if (field_any(&fields, "messages")) {
        read_messages(request, model, &fields);
    } else {
        read_prompts(request, model, &fields);
    }
    json_decref(fields.object);
}

void request_free(struct request *request)
{
    for (size_t i = 0; i < request->prompt_count; i++) {
        buffer_free(&request->prompts[i].tokens);
        buffer_free(&request->prompts[i].text);
    }
    free(request->prompts);
    buffer_free(&request->biases);
    buffer_free(&request->stop_tokens);
    stops_free(&request->stops);
    free(request->cache_salt);
}
