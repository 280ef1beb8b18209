// Added tokens, such as <|im_start|>: found in the text before the model sees it.
#ifndef KVFERRY_ENGINE_TOKENIZER_ADDED_H
#define KVFERRY_ENGINE_TOKENIZER_ADDED_H

#include "engine/tokenizer/steps.h"
#include "engine/tokenizer/vocabulary.h"

struct added_token {
    uint32_t id;
    struct buffer content;
    struct buffer sought; // the content, normalized if the token is
    bool is_special;
    bool is_normalized; // is looked for after the normalizer, not before
    bool is_single_word;
    bool strips_left; // takes the white space on that side with it
    bool strips_right;
};

// The tokens of one pass, sorted by what is sought.
struct added_index {
    struct buffer tokens; // const struct added_token *
    bool is_first_byte[UINT8_MAX + 1];
};

// Starts as {0}.
struct added_tokens {
    struct buffer tokens; // struct added_token
    json_t *places;       // in `tokens`, by content
    uint32_t new_count;   // of those that the vocabulary lacks
    struct added_index raw;
    struct added_index normalized;
};

// Adds the token that an object describes, or gives its flags to the one with that content. As in
// the package, the id is the vocabulary's or else the next free one, whatever the object says.
kvf_status added_read(struct added_tokens *added, const struct vocabulary *vocabulary,
                      const json_t *object);

// Call it once, after the last token is read.
kvf_status added_finish(struct added_tokens *added, const struct steps *normalizer);
void added_free(struct added_tokens *added);

// Or NULL.
const struct added_token *added_find(const struct added_tokens *added, const char *content);

// Appends to `tokens` the ids of those that occur in `text`, and hands over what lies between.
kvf_status added_split(const struct added_index *index, struct span text, bool opens_text,
                       struct buffer *tokens, piece_handler *handle, void *context);

#endif
