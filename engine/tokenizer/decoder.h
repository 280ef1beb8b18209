// The bytes that each token stands for, worked out once from tokenizer.json's "decoder".
#ifndef KVFERRY_ENGINE_TOKENIZER_DECODER_H
#define KVFERRY_ENGINE_TOKENIZER_DECODER_H

#include "engine/tokenizer/added.h"

// A part of the decoder's `bytes`.
struct extent {
    uint32_t start;
    uint32_t end;
};

struct decoded_token {
    struct extent within_text;
    struct extent opening_text; // without the space that encoding put before a text
    bool exists;
    bool is_special;
};

struct decoder {
    struct decoded_token *tokens; // by id
    uint32_t size;
    struct buffer bytes;
    bool is_byte_level;
};

static inline struct span decoder_bytes(const struct decoder *decoder, struct extent extent)
{
    return span_part(span_of_buffer(&decoder->bytes), extent.start, extent.end);
}

// Fills a zeroed structure. Free it whatever is returned.
kvf_status decoder_read(struct decoder *decoder, const json_t *object,
                        const struct vocabulary *vocabulary, const struct added_tokens *added);
void decoder_free(struct decoder *decoder);

#endif
