// One answer to one prompt, as its tokens come: text, stop strings and tool calls.
#ifndef KVFERRY_ENGINE_API_CHOICE_H
#define KVFERRY_ENGINE_API_CHOICE_H

#include "engine/api/request.h"
#include "engine/api/tool_calls.h"

struct scored_token {
    struct drawn drawn;
    uint32_t text_offset; // in characters
};

struct choice {
    const struct request *request;
    const struct prompt *prompt;
    uint32_t index;
    uint32_t token_count;
    struct cached_tokens cached;
    const char *finish_reason; // NULL until it is complete

    // What the client has not been given yet.
    struct buffer text;
    struct buffer tokens; // of uint32_t
    struct buffer scores; // of struct scored_token, if the request wants them
    size_t given_call_count;
    bool has_news;
    bool has_begun; // something was given

    struct detokenizer detokenizer;
    struct stop_search search;
    struct tool_parser parser;
    struct buffer spelled;  // between the detokenizer and the search
    struct buffer released; // between the search and the parser
    uint32_t character_count;
};

// Choices are numbered by prompt, and within that up to n. The request outlives them.
void choice_start(struct choice *choice, const struct request *request,
                  const struct served_model *model, uint32_t index);

// Takes an event that has a token. It may complete the choice before the engine ends its job.
// Fails for lack of memory.
bool choice_take(struct choice *choice, const struct engine_event *event);

// Lets go of the text that is held back, for a choice that will get no more tokens.
void choice_flush(struct choice *choice);

// A view of the news that has all of the text, but at most this many tokens with scores.
struct choice choice_part(const struct choice *choice, size_t max_scores);
void choice_mark_given(struct choice *choice, const struct choice *part);

void choice_free(struct choice *choice);

#endif
