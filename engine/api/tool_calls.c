#include "engine/api/tool_calls.h"

#include <string.h>

#include "engine/api/json.h"

// Integers as reals, so that none is too large. Their values are never used.
#define READ_FLAGS (JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES)

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

// Reads the next key or value of a valid object, and says where its text lies.
static json_t *read_part(const char *text, size_t size_bytes, size_t *start, size_t *end)
{
    size_t at = *end;
    while (is_space(text[at])) {
        at++;
    }
    at++; // the brace, colon or comma
    while (at < size_bytes && is_space(text[at])) {
        at++;
    }
    json_error_t error;
    json_t *part = json_loadb(text + at, size_bytes - at,
                              READ_FLAGS | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    *start = at;
    *end = at + error.position;
    return part;
}

// Writing the parsed arguments out again would change their numbers.
static json_t *text_of_arguments(const char *text, size_t size_bytes)
{
    size_t start = 0;
    size_t end = 0;
    for (bool is_found = false; !is_found;) {
        json_t *key = read_part(text, size_bytes, &start, &end);
        json_t *value = key ? read_part(text, size_bytes, &start, &end) : NULL;
        bool is_read = value != NULL;
        is_found = json_is_text(key, "arguments");
        json_decref(key);
        json_decref(value);
        if (!is_read) {
            return NULL;
        }
    }
    return json_stringn(text + start, end - start);
}

static json_t *read_call(const char *text, size_t size_bytes)
{
    json_t *object = json_loadb(text, size_bytes, READ_FLAGS, NULL);
    json_t *name = json_object_get(object, "name");
    json_t *arguments = json_object_get(object, "arguments");
    json_t *call = NULL;
    // A third member would be lost.
    if (json_string_length(name) > 0 && (!arguments || json_is_object(arguments)) &&
        json_object_size(object) == (arguments ? 2 : 1)) {
        call = json_pack("{s:O, s:o}", "name", name, "arguments",
                         arguments ? text_of_arguments(text, size_bytes) : json_string("{}"));
    }
    json_decref(object);
    return call;
}

static void release(struct tool_parser *parser, size_t size_bytes, struct buffer *content)
{
    buffer_append(content, parser->held.data, size_bytes);
    buffer_drop_front(&parser->held, size_bytes);
    parser->follows_call = false;
}

static void end_call(struct tool_parser *parser, size_t body_end, struct buffer *content)
{
    json_t *call = read_call((const char *)parser->held.data + parser->body_start,
                             body_end - parser->body_start);
    if (call) {
        parser->calls = with_item(parser->calls ? parser->calls : json_array(), call);
        content->failed |= !parser->calls;
        buffer_clear(&parser->held);
        parser->follows_call = true;
    } else {
        release(parser, parser->held.size, content);
    }
    parser->body_start = 0;
    parser->tag_matched = 0;
}

// Either tag has its "<" at the start only, so a mismatch falls back to 0 or 1.
static size_t match_tag(const char *tag, size_t matched, char byte)
{
    return tag[matched] == byte ? matched + 1 : byte == '<';
}

static void take_call_byte(struct tool_parser *parser, char byte, struct buffer *content)
{
    if (parser->is_in_string) {
        // No JSON string spans lines, so a quote that is never closed spoils only its own call.
        parser->is_in_string = byte != '\n' && (parser->is_escaped || byte != '"');
        parser->is_escaped = !parser->is_escaped && byte == '\\';
        return;
    }
    parser->is_in_string = byte == '"';
    parser->tag_matched = match_tag(TOOL_CALL_CLOSE, parser->tag_matched, byte);
    if (parser->tag_matched == strlen(TOOL_CALL_CLOSE)) {
        end_call(parser, parser->held.size - parser->tag_matched, content);
    }
}

static void take_text_byte(struct tool_parser *parser, char byte, struct buffer *content)
{
    size_t before = parser->tag_matched;
    parser->tag_matched = match_tag(TOOL_CALL_OPEN, before, byte);
    if (parser->tag_matched == strlen(TOOL_CALL_OPEN)) {
        parser->body_start = parser->held.size;
        parser->tag_matched = 0;
    } else if (parser->tag_matched == 0 && !is_space(byte)) {
        release(parser, parser->held.size, content);
    } else if (before > 0 && parser->tag_matched <= before) {
        release(parser, parser->held.size - 1, content);
    }
}

bool tool_parser_has_ended(const struct tool_parser *parser)
{
    return parser->ends_at_first_call && parser->calls;
}

void tool_parser_push(struct tool_parser *parser, const char *text, size_t size_bytes,
                      struct buffer *content)
{
    for (size_t at = 0; at < size_bytes && !tool_parser_has_ended(parser); at++) {
        buffer_append(&parser->held, text + at, 1);
        if (parser->held.failed) {
            content->failed = true;
            return;
        }
        if (parser->body_start > 0) {
            take_call_byte(parser, text[at], content);
        } else {
            take_text_byte(parser, text[at], content);
        }
    }
}

void tool_parser_finish(struct tool_parser *parser, struct buffer *content)
{
    if (parser->body_start > 0) {
        end_call(parser, parser->held.size - parser->tag_matched, content);
    } else if (!parser->follows_call || parser->tag_matched > 0) {
        release(parser, parser->held.size, content);
    }
}

void tool_parser_free(struct tool_parser *parser)
{
    json_decref(parser->calls);
    buffer_free(&parser->held);
}
