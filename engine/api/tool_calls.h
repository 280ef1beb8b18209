// Picks Hermes-style calls out of text that comes in pieces:
//
//     <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
//
// Everything else is content, malformed calls too. Only white space before a call, and between the
// last one and the end, is dropped. The result does not depend on where the pieces were cut.
#ifndef KVFERRY_ENGINE_API_TOOL_CALLS_H
#define KVFERRY_ENGINE_API_TOOL_CALLS_H

#include <jansson.h>

#include "base/buffer.h"

#define TOOL_CALL_OPEN "<tool_call>"
#define TOOL_CALL_CLOSE "</tool_call>"

// Set the first member and zero the rest.
struct tool_parser {
    bool ends_at_first_call; // as at a stop string: it ignores what follows

    // An array of {"name", "arguments"}, or NULL. The arguments are text, as the model wrote them.
    json_t *calls;

    struct buffer held; // white space, then the start of a tag or of a call
    size_t tag_matched; // bytes of the tag that comes next
    size_t body_start;  // in `held`; 0 outside a call
    bool is_in_string;
    bool is_escaped;
    bool follows_call; // with no content since
};

// Lack of memory makes `content` fail.
void tool_parser_push(struct tool_parser *parser, const char *text, size_t size_bytes,
                      struct buffer *content);
bool tool_parser_has_ended(const struct tool_parser *parser);

// A call that lacks only its closing tag counts.
void tool_parser_finish(struct tool_parser *parser, struct buffer *content);
void tool_parser_free(struct tool_parser *parser);

#endif
