#include "engine/api/sse.h"

#include <string.h>

enum {
    MAX_UNSENT_BYTES = 64 * 1024,
    MAX_CHUNK_SCORES = 32 // since writing out thousands at once would hold up the loop
};

static struct buffer start_event(void)
{
    struct buffer event = {0};
    buffer_append(&event, "data: ", strlen("data: "));
    return event;
}

static void send_event(struct sse *stream, struct buffer *event)
{
    buffer_append(event, "\n\n", strlen("\n\n"));
    if (event->failed || !exchange_write(stream->exchange, event->data, event->size)) {
        stream->failed = true;
    }
    buffer_free(event);
}

static void send_json(struct sse *stream, json_t *json)
{
    struct buffer event = start_event();
    write_json(json, &event);
    send_event(stream, &event);
}

static void send_news(struct sse *stream, struct choice *choice, size_t max_unsent_bytes)
{
    while (choice->has_news && !stream->failed &&
           exchange_unsent_bytes(stream->exchange) < max_unsent_bytes) {
        struct choice part = choice_part(choice, MAX_CHUNK_SCORES);
        send_json(stream, answer_chunk(stream->answer, &part));
        choice_mark_given(choice, &part);
    }
}

static void send_done(struct sse *stream)
{
    struct buffer event = start_event();
    buffer_printf(&event, "[DONE]");
    send_event(stream, &event);
    exchange_end(stream->exchange);
}

void sse_begin(struct sse *stream)
{
    exchange_add_header(stream->exchange, "Cache-Control", "no-cache");
    exchange_add_header(stream->exchange, "X-Accel-Buffering", "no"); // for nginx
    exchange_begin(stream->exchange, "text/event-stream; charset=utf-8");
}

void sse_offer(struct sse *stream, struct choice *choice)
{
    send_news(stream, choice, MAX_UNSENT_BYTES);
}

bool sse_catch_up(struct sse *stream)
{
    const struct answer *answer = stream->answer;
    for (size_t i = 0; i < answer->choice_count; i++) {
        struct choice *choice = &answer->choices[stream->next_choice];
        sse_offer(stream, choice);
        if (choice->has_news) {
            return false;
        }
        stream->next_choice = (stream->next_choice + 1) % answer->choice_count;
    }
    return true;
}

void sse_end(struct sse *stream)
{
    if (stream->answer->request->streams_usage) {
        send_json(stream, answer_usage_chunk(stream->answer));
    }
    send_done(stream);
}

void sse_break_off(struct sse *stream, const struct problem *problem)
{
    for (size_t i = 0; i < stream->answer->choice_count; i++) {
        choice_flush(&stream->answer->choices[i]);
        send_news(stream, &stream->answer->choices[i], SIZE_MAX);
    }
    struct buffer event = start_event();
    problem_write(problem, &event);
    send_event(stream, &event);
    send_done(stream);
}
