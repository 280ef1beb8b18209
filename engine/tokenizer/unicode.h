// Characters as the `tokenizers` package sees them, whose Unicode versions are not our libraries'.
#ifndef KVFERRY_ENGINE_TOKENIZER_UNICODE_H
#define KVFERRY_ENGINE_TOKENIZER_UNICODE_H

#include "engine/tokenizer/span.h"

// Unless they say otherwise, these take only valid UTF-8.

static inline bool utf8_continues(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}

// The size of the character that `lead` begins.
static inline size_t utf8_size(char lead)
{
    uint8_t byte = (uint8_t)lead;
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

static inline int32_t utf8_read(const char *character)
{
    size_t size = utf8_size(*character);
    int32_t code = (uint8_t)*character & (size == 1 ? 0x7f : 0x7f >> size);
    for (size_t i = 1; i < size; i++) {
        code = code << 6 | (character[i] & 0x3f);
    }
    return code;
}

// Where the character before `offset` starts.
static inline size_t utf8_previous(const char *text, size_t offset)
{
    do {
        offset--;
    } while (utf8_continues(text[offset]));
    return offset;
}

// How many of any bytes are UTF-8, from the start.
size_t utf8_valid_size(struct span bytes);

bool unicode_is_space(int32_t code);
bool unicode_is_word(int32_t code);

// `text`, or a copy in `scratch` where each character that PCRE2 may be too old to know has given
// way to one of the same size and general category. Check `scratch->failed`.
struct span unicode_with_stand_ins(struct span text, struct buffer *scratch);

// Appends the text in Normalization Form C.
void unicode_append_nfc(struct span text, struct buffer *out);

#endif
