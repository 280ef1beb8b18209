#include "engine/tokenizer/byte_level.h"

// Bytes that are visible in Latin-1 are their own characters. The others are numbered from U+0100.
enum {
    DELETE = 0x7f,
    NO_BREAK_SPACE = 0xa0,
    SOFT_HYPHEN = 0xad,
    CODE_OF_NUL = 0x100,
    CODE_OF_DELETE = CODE_OF_NUL + ' ' + 1,
    CODE_OF_SOFT_HYPHEN = CODE_OF_DELETE + NO_BREAK_SPACE - DELETE + 1,
};

static int32_t code_of_byte(uint8_t byte)
{
    if (byte <= ' ') {
        return CODE_OF_NUL + byte;
    }
    if (byte >= DELETE && byte <= NO_BREAK_SPACE) {
        return CODE_OF_DELETE + byte - DELETE;
    }
    return byte == SOFT_HYPHEN ? CODE_OF_SOFT_HYPHEN : byte;
}

// Some byte or other, for a character outside the alphabet.
static uint8_t byte_of_code(int32_t code)
{
    if (code == CODE_OF_SOFT_HYPHEN) {
        return SOFT_HYPHEN;
    }
    if (code >= CODE_OF_DELETE) {
        return (uint8_t)(code - CODE_OF_DELETE + DELETE);
    }
    return (uint8_t)(code >= CODE_OF_NUL ? code - CODE_OF_NUL : code);
}

void byte_level_spell(struct span bytes, struct buffer *spelling)
{
    uint8_t *next = buffer_extend(spelling, 2 * bytes.size);
    if (!next) {
        return;
    }
    for (size_t i = 0; i < bytes.size; i++) {
        int32_t code = code_of_byte((uint8_t)bytes.text[i]);
        if (code < 0x80) {
            *next++ = (uint8_t)code;
        } else {
            *next++ = (uint8_t)(0xc0 | code >> 6);
            *next++ = (uint8_t)(0x80 | (code & 0x3f));
        }
    }
    spelling->size = next - (uint8_t *)spelling->data;
}

void byte_level_read(struct span spelling, struct buffer *bytes)
{
    uint8_t *start = buffer_extend(bytes, spelling.size);
    if (!start) {
        return;
    }
    size_t count = 0;
    for (size_t at = 0; at < spelling.size; at += utf8_size(spelling.text[at])) {
        int32_t code = utf8_read(spelling.text + at);
        start[count] = byte_of_code(code);
        if (code_of_byte(start[count++]) != code) {
            bytes->size -= spelling.size;
            buffer_append(bytes, spelling.text, spelling.size);
            return;
        }
    }
    bytes->size -= spelling.size - count;
}
