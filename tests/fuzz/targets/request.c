// A request's body, as every route of the API reads it and as the router does; and then a model's
// answer, in which the request's stop strings and tool calls are looked for.
#include <stdlib.h>
#include <string.h>

#include "engine/api/json.h"
#include "engine/api/request.h"
#include "engine/api/tool_calls.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/support/tokenizers.h"
#include "tools/route/bodies.h"
#include "tools/route/prefixes.h"

static const char chat_source[] =
    "{% if tools %}{{ tools | tojson }}<tool_call>{\"name\": 1, \"arguments\": 2}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }} {{ m.content | trim }}{{ m.tool_calls }}{% endfor %}"
    "{{ 'assistant' if add_generation_prompt }}{{ enable_thinking }}";

static uint64_t find_room(void *context, uint64_t prompt_bytes)
{
    return prompt_bytes % 3 == 0 ? 0 : 1500;
}

static const struct served_model *open_model(void)
{
    static struct tokenizer *tokenizer;
    static struct chat_template *chat;
    static struct served_model model = {
        "m",
        {.max_model_len = 2048,
         .defaults = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
         .has_store = true,
         .resident_tokens = 1024,
         .token_bytes = 1,
         .find_room = find_room},
        .tokenizer = NULL};
    if (!tokenizer) {
        struct buffer json = {0};
        append_byte_level_tokenizer(&json, "'pre_tokenizer': {'type': 'ByteLevel'}");
        write_scratch_file("tokenizer.json", (struct input){json.data, json.size});
        write_scratch_file("chat_template.jinja",
                           (struct input){(const uint8_t *)chat_source, strlen(chat_source)});
        buffer_free(&json);
        ASSERT(tokenizer_open(scratch_folder(), &tokenizer) == KVF_OK);
        ASSERT(chat_template_open(scratch_folder(), NULL, &chat) == KVF_OK);
        model.tokenizer = tokenizer;
        model.chat = chat;
        model.facts.vocabulary_size = tokenizer_size(tokenizer);
    }
    return &model;
}

// Frees the text.
static void assert_is_json(struct buffer *text)
{
    json_t *value = json_loadb(text->data, text->size, JSON_ALLOW_NUL, NULL);
    ASSERT(!text->failed && json_is_object(value));
    json_decref(value);
    buffer_free(text);
}

static void assert_in_vocabulary(const struct buffer *tokens, size_t stride_bytes,
                                 const struct engine_facts *facts)
{
    for (size_t at = 0; at < tokens->size; at += stride_bytes) {
        ASSERT(*(const uint32_t *)((const char *)tokens->data + at) < facts->vocabulary_size);
    }
}

// What the engine takes on trust.
static void check_job(const struct request *request, const struct engine_facts *facts)
{
    ASSERT(request->prompt_count > 0 && request->prompt_count * request->n <= MAX_CHOICES);
    ASSERT(request->sampling.top_count <= MAX_TOP_LOGPROBS && request->sampling.temperature >= 0);
    ASSERT(request->sampling.top_p > 0 && request->sampling.repetition_penalty > 0);
    assert_in_vocabulary(&request->biases, sizeof(struct token_bias), facts);
    assert_in_vocabulary(&request->stop_tokens, sizeof(uint32_t), facts);
    for (size_t i = 0; i < request->prompt_count; i++) {
        const struct prompt *prompt = &request->prompts[i];
        size_t count = BUFFER_COUNT(prompt->tokens, uint32_t);
        ASSERT(count > 0 && prompt->max_tokens > 0 && prompt->max_tokens >= request->min_tokens);
        ASSERT(count + prompt->max_tokens <= facts->max_model_len);
        assert_in_vocabulary(&prompt->tokens, sizeof(uint32_t), facts);
    }
}

// Appends the content, and then the calls.
static void read_answer(const struct request *request, struct input answer, size_t piece_bytes,
                        struct buffer *out)
{
    struct stop_search search = {0};
    struct tool_parser parser = {.ends_at_first_call = request->ends_at_first_call};
    struct buffer text = {0};
    bool has_stopped = false;
    for (size_t at = 0; at < answer.size && !has_stopped; at += piece_bytes) {
        has_stopped = stop_search_push(&search, &request->stops, (const char *)answer.bytes + at,
                                       MIN(piece_bytes, answer.size - at), true, &text);
    }
    if (!has_stopped) {
        stop_search_finish(&search, &text);
    }
    for (size_t at = 0; at < text.size; at += piece_bytes) {
        tool_parser_push(&parser, (char *)text.data + at, MIN(piece_bytes, text.size - at), out);
    }
    tool_parser_finish(&parser, out);
    write_json(parser.calls ? json_incref(parser.calls) : json_array(), out);
    tool_parser_free(&parser);
    stop_search_free(&search);
    buffer_free(&text);
}

static void check_pieces_do_not_matter(const struct request *request, struct input answer)
{
    struct buffer whole = {0};
    struct buffer pieced = {0};
    read_answer(request, answer, answer.size, &whole);
    read_answer(request, answer, 1 + answer.size % 3, &pieced);
    ASSERT(!whole.failed && whole.size == pieced.size &&
           memcmp(whole.data, pieced.data, whole.size) == 0);
    buffer_free(&whole);
    buffer_free(&pieced);
}

static bool serve(enum request_kind kind, const struct served_model *model, struct input body,
                  struct input answer)
{
    struct request request = {.kind = kind};
    struct problem problem = {0};
    request_read(&request, model, (const char *)body.bytes, body.size, &problem);
    if (problem.kind != PROBLEM_NONE) {
        struct buffer json = {0};
        problem_write(&problem, &json);
        assert_is_json(&json);
        ASSERT(problem_status(&problem) / 100 == 4 || problem.kind == PROBLEM_NO_STORE);
    } else if (kind <= REQUEST_CHAT) {
        check_job(&request, &model->facts);
        check_pieces_do_not_matter(&request, answer);
    }
    request_free(&request);
    return problem.kind == PROBLEM_NONE;
}

static void route(struct input body)
{
    json_t *request = NULL;
    if (!is_accepted(read_json_object((const char *)body.bytes, body.size, &request))) {
        return;
    }
    struct buffer out = {0};
    prefixes_read(request, &out);
    ASSERT(BUFFER_COUNT(out, uint64_t) <= MAX_PREFIXES);
    struct bodies bodies = {0};
    if (bodies_prepare(&bodies, request)) {
        bodies_write_prefill(&bodies, 1, &out);
        assert_is_json(&out);
        bodies_write_decode(&bodies, handoff_to_json(&(struct handoff){.role = HANDOFF_TAKE}),
                            &out);
        assert_is_json(&out);
    }
    bodies_free(&bodies);
    buffer_free(&out);
    json_decref(request);
}

static bool run(struct input input)
{
    struct served_model model = *open_model();
    struct input body = take_part(&input);
    struct input answer = take_part(&input);
    if (input.size > 0) { // a server with the least that one can have
        model = (struct served_model){"m", .facts = model.facts};
        model.facts.has_store = false;
    }
    route(body);
    bool is_served = false;
    for (enum request_kind kind = REQUEST_COMPLETION; kind <= REQUEST_DETOKENIZE; kind++) {
        is_served |= serve(kind, &model, body, answer);
    }
    return is_served;
}

static void sow(void)
{
    SEED(ACCEPTED,
         "{'model': 'm', 'prompt': ['the ferry', 'é'], 'n': 2, 'best_of': 2, 'max_tokens': 9,"
         "'min_tokens': 1, 'temperature': 0.5, 'top_p': 0.9, 'top_k': -1, 'min_p': 0, 'seed': 7,"
         "'presence_penalty': 1, 'frequency_penalty': -1, 'repetition_penalty': 1.1, 'echo': true,"
         "'logit_bias': {'5': -100}, 'stop': ['abab', 'é'], 'stop_token_ids': [1], 'priority': 1,"
         "'include_stop_str_in_output': true, 'ignore_eos': true, 'cache_salt': 's', 'user': 'u'}",
         "xabaabab y");
    SEED(ACCEPTED,
         "{'messages': [{'role': 'developer', 'content': [{'type': 'text', 'text': 'a'}]},"
         "{'role': 'assistant', 'content': null, 'tool_calls': [{'id': 'c', 'type': 'function',"
         "'function': {'name': 'f', 'arguments': '{\\'x\\': 1}'}}]}, {'role': 'tool',"
         "'content': '3', 'tool_call_id': 'c'}], 'tools': [{'type': 'function', 'function':"
         "{'name': 'f', 'parameters': {}}}], 'tool_choice': 'auto', 'parallel_tool_calls': false,"
         "'chat_template_kwargs': {'enable_thinking': false}, 'logprobs': true, 'top_logprobs': 2,"
         "'stream': true, 'stream_options': {'include_usage': true}, 'max_completion_tokens': 5}",
         "So <tool_call>\n{'name': 'f', 'arguments': {'a': '</tool_call>\\''}}</tool_call> <tool");
    SEED(
        ACCEPTED,
        "{'prompt': [[3, 4], [5]], 'logprobs': 1, 'kv_transfer_params': {'do_remote_prefill': true,"
        "'kvferry_handoff': '00000000000000a1', 'remote_host': 'localhost', 'remote_port': 1,"
        "'kvferry_early': true}}",
        "<tool_call>{'name': 'f'}</tool_call> <tool_call>{'arguments': {}, 'name': 'g'}");
    SEED(ACCEPTED, "{'prompt': [3, 4], 'return_token_ids': true}", "a", "bare");
    SEED(REFUSED, "{'model': 'another', 'prompt': 'a'}");
    SEED(ACCEPTED, "{'tokens': [0, 207, 181, 5]}");
    SEED(ACCEPTED, "{'prompt': 'a', 'add_special_tokens': false}");
    SEED(REFUSED, "{'prompt': 'ab', 'max_tokens': 2000, 'kv_transfer_params': {'other': 1}}");
}

const struct fuzz_target request_target = {"request", run, sow, .takes_json = true};
