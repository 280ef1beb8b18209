#include "engine/template/jinja/strings.h"

// The size of the character at `offset` if it is to be stripped, or else 0.
static size_t strippable_bytes(struct work *work, struct value string, size_t offset,
                               struct value characters)
{
    size_t end = offset;
    int32_t code = string_next(work, string, &end);
    bool matches =
        characters.kind == VALUE_STRING
            ? string_find(work, characters, string_part(string, offset, end), 0) != NOT_FOUND
            : code_point_is_space(code);
    return matches ? end - offset : 0;
}

struct value string_strip(struct work *work, struct value string, struct value characters,
                          enum string_side sides)
{
    for (size_t size = 1; (sides & SIDE_LEFT) && string.size > 0 && size > 0;) {
        size = strippable_bytes(work, string, 0, characters);
        string = string_part(string, size, string.size);
    }
    for (size_t size = 1; (sides & SIDE_RIGHT) && string.size > 0 && size > 0;) {
        size = strippable_bytes(work, string, string_last_offset(string), characters);
        string.size -= size;
    }
    return string;
}

static struct value split_words(struct work *work, struct value rest, int64_t max_splits)
{
    struct value words = EMPTY_LIST;
    while ((rest = string_strip(work, rest, NONE_VALUE, SIDE_LEFT)).size > 0) {
        size_t end = (int64_t)words.size == max_splits ? rest.size : 0;
        size_t next = end;
        while (end < rest.size && !code_point_is_space(string_next(work, rest, &next))) {
            end = next;
        }
        list_push(work, &words, string_part(rest, 0, end));
        rest = string_part(rest, end, rest.size);
    }
    return words;
}

struct value string_split(struct work *work, struct value string, struct value separator,
                          int64_t max_splits)
{
    if (separator.kind != VALUE_STRING) {
        return split_words(work, string, max_splits);
    }
    if (separator.size == 0) {
        WORK_FAIL(work, "cannot split at an empty separator");
    }
    struct value parts = EMPTY_LIST;
    size_t start = 0;
    size_t end = 0;
    while ((int64_t)parts.size != max_splits &&
           (end = string_find(work, string, separator, start)) != NOT_FOUND) {
        list_push(work, &parts, string_part(string, start, end));
        start = end + separator.size;
    }
    list_push(work, &parts, string_part(string, start, string.size));
    return parts;
}

struct value string_replace(struct work *work, struct value string, struct value old,
                            struct value replacement, int64_t max_count)
{
    struct value result = EMPTY_STRING;
    size_t copied = 0;
    size_t at = 0;
    for (int64_t count = 0; count != max_count && at <= string.size; count++) {
        at = string_find(work, string, old, at);
        if (at == NOT_FOUND) {
            break;
        }
        string_append(work, &result, string_part(string, copied, at));
        string_append(work, &result, replacement);
        at += old.size;
        copied = at;
        if (old.size == 0) { // which is found between any two characters
            string_next(work, string, &at);
        }
    }
    string_append(work, &result, string_part(string, copied, string.size));
    return result;
}

struct value string_lines(struct work *work, struct value string)
{
    struct value lines = EMPTY_LIST;
    size_t start = 0;
    for (size_t end = 0, next = 0; end < string.size; end = next) {
        int32_t code = string_next(work, string, &next);
        if (code_point_ends_line(code)) {
            list_push(work, &lines, string_part(string, start, end));
            next += code == '\r' && next < string.size && string.bytes[next] == '\n';
            start = next;
        }
    }
    if (start < string.size) {
        list_push(work, &lines, string_part(string, start, string.size));
    }
    return lines;
}

struct value string_escape(struct work *work, struct value string)
{
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    for (size_t i = 0; !string.is_markup && i < COUNT_OF(entities); i++) {
        string = string_replace(work, string, value_string(entities[i][0]),
                                value_string(entities[i][1]), -1);
    }
    string.is_markup = true;
    return string;
}

const char *string_terminated(struct work *work, struct value string)
{
    return memcpy(work_allocate(work, string.size + 1), string.bytes, string.size);
}
