#include "engine/template/jinja/strings.h"

#include <utf8proc.h>

enum {
    NEXT_LINE = 0x85,
    SHARP_S = 0xdf,
    LINE_SEPARATOR = 0x2028,
    PARAGRAPH_SEPARATOR = 0x2029,
};

static bool is_one_of(int32_t code, const char *characters)
{
    return code > 0 && code < 0x80 && strchr(characters, code);
}

static bool ends_line(int32_t code)
{
    return is_one_of(code, "\n\v\f\r\x1c\x1d\x1e") || code == NEXT_LINE || code == LINE_SEPARATOR ||
           code == PARAGRAPH_SEPARATOR;
}

bool code_point_is_space(int32_t code)
{
    return is_one_of(code, "\t\x1f") || ends_line(code) ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

static bool continues_character(char byte)
{
    return (byte & 0xc0) == 0x80;
}

int32_t string_next(struct work *work, struct value string, size_t *offset)
{
    int32_t code = -1;
    ssize_t size = utf8proc_iterate((const uint8_t *)string.bytes + *offset,
                                    (ssize_t)(string.size - *offset), &code);
    work_step(work, 0);
    *offset += MAX(size, 1);
    return code;
}

void string_append_code_point(struct work *work, struct value *string, int32_t code)
{
    uint8_t bytes[4];
    string_append(work, string, value_bytes((char *)bytes, utf8proc_encode_char(code, bytes)));
}

struct value string_part(struct value string, size_t start_offset, size_t end_offset)
{
    string.bytes += start_offset;
    string.size = end_offset - start_offset;
    return string;
}

size_t string_length(struct work *work, struct value string)
{
    size_t length = 0;
    work_step(work, string.size);
    for (size_t i = 0; i < string.size; i++) {
        length += !continues_character(string.bytes[i]);
    }
    return length;
}

size_t string_offset(struct work *work, struct value string, size_t index)
{
    size_t offset = 0;
    while (offset < string.size && (continues_character(string.bytes[offset]) || index-- > 0)) {
        offset++;
    }
    work_step(work, offset);
    return offset;
}

size_t string_find(struct work *work, struct value string, struct value part, size_t from_offset)
{
    const char *start = string.bytes + from_offset;
    const char *found = memmem(start, string.size - from_offset, part.bytes, part.size);
    work_step(work, found ? (size_t)(found - start) + part.size : string.size - from_offset);
    return found ? (size_t)(found - string.bytes) : NOT_FOUND;
}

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
        size_t last = string.size - 1;
        while (last > 0 && continues_character(string.bytes[last])) {
            last--;
        }
        size = strippable_bytes(work, string, last, characters);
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
        if (ends_line(code)) {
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

static bool raises_next(enum string_case style, int32_t code)
{
    if (style == CASE_TITLE) {
        utf8proc_category_t category = utf8proc_category(code);
        return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
    }
    if (style == CASE_TITLE_FILTER) {
        return code_point_is_space(code) || is_one_of(code, "-({[<");
    }
    return style == CASE_UPPER;
}

struct value string_change_case(struct work *work, struct value string, enum string_case style)
{
    struct value result = EMPTY_STRING;
    bool is_capital = style == CASE_UPPER || style == CASE_TITLE_FILTER;
    bool raises = style != CASE_LOWER;
    for (size_t offset = 0; offset < string.size;) {
        int32_t code = string_next(work, string, &offset);
        if (!raises) {
            string_append_code_point(work, &result, utf8proc_tolower(code));
        } else if (code == SHARP_S) {
            string_append(work, &result, value_string(is_capital ? "SS" : "Ss"));
        } else {
            string_append_code_point(work, &result,
                                     is_capital ? utf8proc_toupper(code) : utf8proc_totitle(code));
        }
        raises = raises_next(style, code);
    }
    return result;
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
