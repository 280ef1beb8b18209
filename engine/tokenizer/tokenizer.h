// Text to token ids and back, as a checkpoint's tokenizer.json says.
#ifndef KVFERRY_ENGINE_TOKENIZER_TOKENIZER_H
#define KVFERRY_ENGINE_TOKENIZER_TOKENIZER_H

#include "base/buffer.h"
#include "kvferry.h"

// Immutable, so any number of threads may use it at once.
struct tokenizer;

// Reads the tokenizer of a checkpoint folder. What it does not implement is refused by name.
kvf_status tokenizer_open(const char *folder, struct tokenizer **tokenizer);
void tokenizer_close(struct tokenizer *tokenizer);

// One more than the highest id.
uint32_t tokenizer_size(const struct tokenizer *tokenizer);

// The id of a token as tokenizer.json spells it, added tokens included.
bool tokenizer_find(const struct tokenizer *tokenizer, const char *spelling, uint32_t *token);

// Appends uint32_t ids to `tokens`. `add_special` adds what the post-processor says, such as BOS.
// Text that is not UTF-8 is KVF_INVALID.
kvf_status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size_bytes,
                            bool add_special, struct buffer *tokens);

// The bytes that a token stands for in mid-text, which may be part of a character. They live as
// long as the tokenizer. An id that it lacks has none.
const char *tokenizer_bytes(const struct tokenizer *tokenizer, uint32_t token, size_t *size_bytes);

// Turns a stream of tokens into text. Set the first three fields and zero the rest.
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool keeps_special;
    bool continues_text; // the tokens follow a prompt, so a leading space is theirs
    uint8_t held[4];     // the start of a character
    uint8_t held_count;
    bool has_begun;
};

// Append whole characters only to `text`. Bytes that can be part of none become U+FFFD.
void detokenizer_push(struct detokenizer *stream, uint32_t token, struct buffer *text);
void detokenizer_finish(struct detokenizer *stream, struct buffer *text);

#endif
