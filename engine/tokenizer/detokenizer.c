#include <string.h>

#include "engine/tokenizer/parts.h"
#include "engine/tokenizer/tokenizer.h"

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

static bool can_lead(uint8_t byte)
{
    return byte < 0x80 || (byte >= 0xc2 && byte <= 0xf4);
}

// Some leads narrow the second byte, to rule out long forms, surrogates and codes past U+10FFFF.
static bool can_follow(const struct detokenizer *stream, uint8_t byte)
{
    uint8_t lead = stream->held_count == 1 ? stream->held[0] : 0;
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= lowest && byte <= highest;
}

// The package marks an unfinished character once if it is byte-level, and otherwise byte by byte.
static void give_up_held(struct detokenizer *stream, struct buffer *text)
{
    bool is_byte_level = stream->tokenizer->decoder.is_byte_level;
    int count = is_byte_level ? MIN(stream->held_count, 1) : stream->held_count;
    for (int i = 0; i < count; i++) {
        buffer_append(text, REPLACEMENT_CHARACTER, strlen(REPLACEMENT_CHARACTER));
    }
    stream->held_count = 0;
}

static void push_byte(struct detokenizer *stream, uint8_t byte, struct buffer *text)
{
    if (stream->held_count > 0 && !can_follow(stream, byte)) {
        give_up_held(stream, text);
    }
    stream->held[stream->held_count++] = byte;
    if (!can_lead(stream->held[0])) {
        give_up_held(stream, text);
    } else if (stream->held_count == utf8_size((char)stream->held[0])) {
        buffer_append(text, stream->held, stream->held_count);
        stream->held_count = 0;
    }
}

void detokenizer_push(struct detokenizer *stream, uint32_t token, struct buffer *text)
{
    const struct decoder *decoder = &stream->tokenizer->decoder;
    const struct decoded_token *decoded = token < decoder->size ? &decoder->tokens[token] : NULL;
    if (!decoded || !decoded->exists || (decoded->is_special && !stream->keeps_special)) {
        return;
    }
    bool opens_text = !stream->continues_text && !stream->has_begun;
    struct span bytes =
        decoder_bytes(decoder, opens_text ? decoded->opening_text : decoded->within_text);
    stream->has_begun = true;
    for (size_t i = 0; i < bytes.size; i++) {
        push_byte(stream, (uint8_t)bytes.text[i], text);
    }
}

void detokenizer_finish(struct detokenizer *stream, struct buffer *text)
{
    give_up_held(stream, text);
}
