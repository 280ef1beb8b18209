// Finds the code points in strings of UTF-8.
#include <utf8proc.h>

#include "engine/template/jinja/strings.h"

enum {
    NEXT_LINE = 0x85,
    LINE_SEPARATOR = 0x2028,
    PARAGRAPH_SEPARATOR = 0x2029,
};

bool code_point_is_one_of(int32_t code, const char *ascii_characters)
{
    return code > 0 && code < 0x80 && strchr(ascii_characters, code);
}

bool code_point_ends_line(int32_t code)
{
    return code_point_is_one_of(code, "\n\v\f\r\x1c\x1d\x1e") || code == NEXT_LINE ||
           code == LINE_SEPARATOR || code == PARAGRAPH_SEPARATOR;
}

bool code_point_is_space(int32_t code)
{
    return code_point_is_one_of(code, "\t\x1f") || code_point_ends_line(code) ||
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

size_t string_last_offset(struct value string)
{
    size_t offset = string.size - 1;
    while (offset > 0 && continues_character(string.bytes[offset])) {
        offset--;
    }
    return offset;
}

size_t string_find(struct work *work, struct value string, struct value part, size_t from_offset)
{
    const char *start = string.bytes + from_offset;
    const char *found = memmem(start, string.size - from_offset, part.bytes, part.size);
    work_step(work, found ? (size_t)(found - start) + part.size : string.size - from_offset);
    return found ? (size_t)(found - string.bytes) : NOT_FOUND;
}
