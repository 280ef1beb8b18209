#include "engine/api/answer.h"

#include <inttypes.h>

#include "engine/api/handoff_json.h"
#include "engine/api/logprobs.h"
#include "kernels/model/noise.h"

static json_t *ids_of(const struct buffer *tokens)
{
    const uint32_t *ids = tokens->data;
    json_t *array = json_array();
    for (size_t i = 0; i < BUFFER_COUNT(*tokens, uint32_t); i++) {
        array = with_item(array, json_integer(ids[i]));
    }
    return array;
}

// A prompt counts once, by its first choice.
static json_t *usage_of(const struct choice *choices, size_t count, uint32_t n)
{
    json_int_t prompt = 0;
    json_int_t completion = 0;
    json_int_t device = 0;
    json_int_t ram = 0;
    json_int_t disk = 0;
    json_int_t peer = 0;
    for (size_t i = 0; i < count; i++) {
        completion += choices[i].token_count;
        if (i % n == 0) {
            prompt += BUFFER_COUNT(choices[i].prompt->tokens, uint32_t);
            device += choices[i].cached.device;
            ram += choices[i].cached.ram;
            disk += choices[i].cached.disk;
            peer += choices[i].cached.peer;
        }
    }
    return json_pack("{s:I, s:I, s:I, s:{s:I, s:I, s:I, s:I, s:I}}", "prompt_tokens", prompt,
                     "completion_tokens", completion, "total_tokens", prompt + completion,
                     "prompt_tokens_details", "cached_tokens", device + ram + disk + peer,
                     "device_tokens", device, "ram_tokens", ram, "disk_tokens", disk, "peer_tokens",
                     peer);
}

static json_t *new_calls(const struct answer *answer, const struct choice *choice)
{
    json_t *calls = json_array();
    for (size_t i = choice->given_call_count; i < json_array_size(choice->parser.calls); i++) {
        uint64_t id = noise_bits(noise_bits(answer->id, choice->index), i);
        json_t *call =
            json_pack("{s:o, s:s, s:O}", "id", json_sprintf("call_%016" PRIx64, id), "type",
                      "function", "function", json_array_get(choice->parser.calls, i));
        if (answer->request->streams) {
            call = with_member(call, "index", json_integer((json_int_t)i));
        }
        calls = with_item(calls, call);
    }
    return calls;
}

static json_t *message_of(const struct answer *answer, const struct choice *choice)
{
    bool has_calls = json_array_size(choice->parser.calls) > choice->given_call_count;
    json_t *content = has_calls && choice->text.size == 0
                          ? json_null()
                          : text_to_json(choice->text.data, choice->text.size);
    json_t *message = json_pack("{s:s*, s:o}", "role", choice->has_begun ? NULL : "assistant",
                                "content", content);
    return has_calls ? with_member(message, "tool_calls", new_calls(answer, choice)) : message;
}

static json_t *text_of(const struct choice *choice)
{
    if (choice->has_begun || !choice->request->echoes) {
        return text_to_json(choice->text.data, choice->text.size);
    }
    struct buffer both = {0};
    buffer_append(&both, choice->prompt->text.data, choice->prompt->text.size);
    buffer_append(&both, choice->text.data, choice->text.size);
    json_t *text = both.failed ? NULL : text_to_json(both.data, both.size);
    buffer_free(&both);
    return text;
}

static json_t *choice_to_json(const struct answer *answer, const struct choice *choice)
{
    const struct request *request = answer->request;
    json_t *json = json_pack("{s:i}", "index", (int)choice->index);
    if (request->kind == REQUEST_CHAT) {
        json =
            with_member(json, request->streams ? "delta" : "message", message_of(answer, choice));
    } else {
        json = with_member(json, "text", text_of(choice));
    }
    json = with_member(json, "logprobs", logprobs_to_json(choice));
    json = with_member(json, "finish_reason",
                       choice->finish_reason ? json_string(choice->finish_reason) : json_null());
    if (!request->returns_token_ids) {
        return json;
    }
    if (request->kind == REQUEST_COMPLETION && !choice->has_begun) {
        json = with_member(json, "prompt_token_ids", ids_of(&choice->prompt->tokens));
    }
    return with_member(json, "token_ids", ids_of(&choice->tokens));
}

static json_t *envelope(const struct answer *answer, const struct choice *choices, size_t count)
{
    const struct request *request = answer->request;
    bool is_chat = request->kind == REQUEST_CHAT;
    const char *chat_object = request->streams ? "chat.completion.chunk" : "chat.completion";
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++) {
        array = with_item(array, choice_to_json(answer, &choices[i]));
    }
    json_t *json = json_pack("{s:o, s:s, s:I, s:s, s:o}", "id",
                             json_sprintf("%scmpl-%016" PRIx64, is_chat ? "chat" : "", answer->id),
                             "object", is_chat ? chat_object : "text_completion", "created",
                             (json_int_t)answer->created_seconds, "model", answer->model->name,
                             "choices", array);
    if (is_chat && request->returns_token_ids && count > 0 && !choices->has_begun) {
        json = with_member(json, "prompt_token_ids", ids_of(&choices->prompt->tokens));
    }
    if (answer->handoff.role != HANDOFF_NONE && count > 0 && choices->index == 0 &&
        choices->finish_reason) {
        json = with_member(json, HANDOFF_FIELD, handoff_to_json(&answer->handoff));
    }
    return json;
}

static json_t *with_usage(json_t *json, const struct answer *answer)
{
    return with_member(json, "usage",
                       usage_of(answer->choices, answer->choice_count, answer->request->n));
}

json_t *answer_whole(const struct answer *answer)
{
    const struct prompt *prompt = answer->request->prompts;
    switch (answer->request->kind) {
    case REQUEST_TOKENIZE:
        return json_pack("{s:I, s:I, s:o, s:n}", "count",
                         (json_int_t)BUFFER_COUNT(prompt->tokens, uint32_t), "max_model_len",
                         (json_int_t)answer->model->facts.max_model_len, "tokens",
                         ids_of(&prompt->tokens), "token_strs");
    case REQUEST_DETOKENIZE:
        return json_pack("{s:o}", "prompt", text_to_json(prompt->text.data, prompt->text.size));
    default:
        return with_usage(envelope(answer, answer->choices, answer->choice_count), answer);
    }
}

json_t *answer_chunk(const struct answer *answer, const struct choice *choice)
{
    json_t *json = envelope(answer, choice, 1);
    if (!answer->request->streams_usage) {
        return json;
    }
    return with_member(json, "usage",
                       answer->request->streams_usage_always ? usage_of(choice, 1, 1)
                                                             : json_null());
}

json_t *answer_usage_chunk(const struct answer *answer)
{
    return with_usage(envelope(answer, NULL, 0), answer);
}
