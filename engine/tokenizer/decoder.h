// The bytes that each token stands for, worked out once from tokenizer.json's "decoder".
#ifndef KVFERRY_ENGINE_TOKENIZER_DECODER_H
#define KVFERRY_ENGINE_TOKENIZER_DECODER_H

#include "engine/tokenizer/added.h"

struct decoded_token {
    size_t offset; // in the decoder's `bytes`
    uint32_t size_bytes;
    bool exists;
    bool is_special;
    bool is_fallback_byte;
};

// What becomes of the space that encoding put before a text.
enum opening_space {
    OPENING_SPACE_KEPT,
    OPENING_SPACE_STRIPPED,  // one goes
    OPENING_SPACES_OF_TOKEN, // all in the first token go
};

struct decoder {
    struct decoded_token *tokens; // by id
    uint32_t size;
    struct buffer bytes;
    enum opening_space opening_space;
    bool is_byte_level;
};

// Fills a zeroed structure. Free it whatever is returned.
kvf_status decoder_read(struct decoder *decoder, const json_t *object,
                        const struct vocabulary *vocabulary, const struct added_tokens *added);
void decoder_free(struct decoder *decoder);

#endif
