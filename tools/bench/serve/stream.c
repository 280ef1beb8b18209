#include "tools/bench/serve/stream.h"

#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

#define DATA_FIELD "data:"
#define LAST_EVENT "[DONE]"

enum {
    MAX_LINE_BYTES = 64 << 20, // vLLM repeats the prompt's ids in the first event
    MAX_QUOTED_BYTES = 300,
};

// Servers put it in one of several places. NULL if it is in none.
static const char *find_message(const json_t *reply)
{
    const json_t *error = json_object_get(reply, "error");
    const json_t *places[] = {json_object_get(error, "message"), error,
                              json_object_get(reply, "message"), json_object_get(reply, "detail")};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (json_is_string(places[i])) {
            return json_string_value(places[i]);
        }
    }
    return NULL;
}

static kvf_status quote(const char *what, const char *bytes, size_t size)
{
    json_t *reply = json_loadb(bytes, size, 0, NULL);
    const char *message = find_message(reply);
    if (message) {
        set_last_error("%s: %s", what, message);
    } else {
        set_last_error("%s: %.*s", what, (int)MIN(size, MAX_QUOTED_BYTES), bytes);
    }
    json_decref(reply);
    return KVF_IO_ERROR;
}

kvf_status explain_http_error(long code, const struct buffer *body)
{
    char what[32];
    snprintf(what, sizeof what, "HTTP %ld", code);
    return body->size > 0 ? quote(what, body->data, body->size) : FAIL(KVF_IO_ERROR, "%s", what);
}

// Tokens that come together share the wait for them.
static void note_tokens(struct stream *stream, size_t count, uint64_t now_ns)
{
    if (stream->first_token_ns == 0) {
        stream->first_token_ns = now_ns;
    } else {
        double gap_ms = (double)(now_ns - stream->last_token_ns) / (double)(NS_PER_MS * count);
        for (size_t i = 0; i < count; i++) {
            BUFFER_PUSH(&stream->gaps_ms, gap_ms);
        }
    }
    stream->last_token_ns = now_ns;
}

static void read_choice(struct stream *stream, const json_t *choice, uint64_t now_ns)
{
    const json_t *text = json_object_get(choice, "text");
    const json_t *ids = json_object_get(choice, "token_ids");
    if (stream->uses_token_ids && json_array_size(ids) > 0) {
        for (size_t i = 0; i < json_array_size(ids); i++) {
            prompt_add_id(&stream->answer, (uint64_t)json_integer_value(json_array_get(ids, i)));
        }
        note_tokens(stream, json_array_size(ids), now_ns);
    } else if (!stream->uses_token_ids && json_string_length(text) > 0) {
        prompt_add_text(&stream->answer, text);
        note_tokens(stream, 1, now_ns);
    }
    if (json_is_string(json_object_get(choice, "finish_reason"))) {
        stream->finish_ns = now_ns;
    }
}

static bool read_count(const json_t *object, const char *name, uint64_t *count)
{
    const json_t *value = json_object_get(object, name);
    bool is_count = json_is_integer(value) && json_integer_value(value) >= 0;
    *count = is_count ? (uint64_t)json_integer_value(value) : 0;
    return is_count;
}

static void read_usage(const json_t *object, struct usage *usage)
{
    const json_t *details = json_object_get(object, "prompt_tokens_details");
    usage->has_counts = read_count(object, "prompt_tokens", &usage->prompt_tokens) &&
                        read_count(object, "completion_tokens", &usage->output_tokens);
    usage->has_cached = read_count(details, "cached_tokens", &usage->cached_tokens);
}

static kvf_status read_event(struct stream *stream, const char *data, size_t size, uint64_t now_ns)
{
    json_t *event = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    const json_t *error = json_object_get(event, "error");
    const json_t *usage = json_object_get(event, "usage");
    kvf_status status = KVF_OK;
    if (!json_is_object(event)) {
        status = quote("an event is not a JSON object", data, size);
    } else if (error && !json_is_null(error)) {
        status = quote("the stream reports an error", data, size);
    } else {
        read_choice(stream, json_array_get(json_object_get(event, "choices"), 0), now_ns);
        if (json_is_object(usage)) {
            read_usage(usage, &stream->usage);
        }
    }
    json_decref(event);
    return status;
}

static bool starts_with(const char *bytes, size_t size, const char *start)
{
    return size >= strlen(start) && memcmp(bytes, start, strlen(start)) == 0;
}

static kvf_status read_line(struct stream *stream, const char *line, size_t size, uint64_t now_ns)
{
    if (!starts_with(line, size, DATA_FIELD)) {
        return KVF_OK;
    }
    size_t start = strlen(DATA_FIELD);
    while (start < size && (line[start] == ' ' || line[start] == '\r')) {
        start++;
    }
    if (start == size || starts_with(line + start, size - start, LAST_EVENT)) {
        return KVF_OK;
    }
    return read_event(stream, line + start, size - start, now_ns);
}

kvf_status stream_read(struct stream *stream, const char *bytes, size_t size, uint64_t now_ns)
{
    struct buffer *unread = &stream->unread;
    for (const char *end = NULL; size > 0 && (end = memchr(bytes, '\n', size));) {
        size_t length = (size_t)(end - bytes);
        buffer_append(unread, bytes, length);
        TRY(unread->failed ? FAIL_NO_MEMORY()
                           : read_line(stream, unread->data, unread->size, now_ns));
        buffer_clear(unread);
        bytes += length + 1;
        size -= length + 1;
    }
    buffer_append(unread, bytes, size);
    if (unread->size > MAX_LINE_BYTES) {
        return FAIL(KVF_IO_ERROR, "an event is over %s", format_size(MAX_LINE_BYTES).text);
    }
    return KVF_OK;
}

kvf_status stream_end(struct stream *stream, uint64_t now_ns)
{
    TRY(stream_read(stream, "\n", 1, now_ns));
    if (stream->answer.failed || stream->gaps_ms.failed) {
        return FAIL_NO_MEMORY();
    }
    if (stream->finish_ns == 0) {
        return FAIL(KVF_IO_ERROR, "the reply ended before any event with a finish_reason");
    }
    if (stream->first_token_ns == 0 && stream->uses_token_ids) {
        return FAIL(KVF_UNSUPPORTED, "the server ignores return_token_ids: leave out --token-ids");
    }
    // An answer of nothing but special tokens has no text.
    if (stream->first_token_ns == 0) {
        stream->first_token_ns = stream->finish_ns;
    }
    return KVF_OK;
}

void stream_free(struct stream *stream)
{
    buffer_free(&stream->unread);
    buffer_free(&stream->answer);
    buffer_free(&stream->gaps_ms);
}
