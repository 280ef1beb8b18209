// A normalizer or a pre-tokenizer, as a row of steps that rewrite a text or cut it into pieces.
#ifndef KVFERRY_ENGINE_TOKENIZER_STEPS_H
#define KVFERRY_ENGINE_TOKENIZER_STEPS_H

#include <jansson.h>

#include "engine/tokenizer/pattern.h"

enum {
    MAX_STEPS = 16
};

enum step_kind {
    STEP_NFC,
    STEP_REPLACE,        // each match of `pattern` becomes `text`
    STEP_PREPEND,        // `text` goes before every piece
    STEP_ENSURE_PREFIX,  // ... that does not start with it
    STEP_ENSURE_OPENING, // ... and that opens the whole text
    STEP_SPLIT,
    STEP_BYTE_LEVEL,
};

// What a split does with a match.
enum split_behavior {
    SPLIT_REMOVED,
    SPLIT_ISOLATED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
};

struct step {
    enum step_kind kind;
    struct pattern pattern;
    struct buffer text;
    enum split_behavior behavior;
    bool inverts; // what lies between the matches counts as the matches
};

// Starts as {0}, which passes a text on as it is.
struct steps {
    struct step items[MAX_STEPS];
    size_t count;
};

// These append. `object` may be NULL. Free the steps whatever is returned.
kvf_status steps_read_normalizer(struct steps *steps, const json_t *object);
kvf_status steps_read_pre_tokenizer(struct steps *steps, const json_t *object);
void steps_free(struct steps *steps);

// Takes a piece, which is never empty and lives only during the call.
typedef kvf_status piece_handler(void *context, struct span piece, bool opens_text);

// One thread's use of some steps. Set the first three fields and zero the rest.
struct steps_run {
    const struct steps *steps;
    piece_handler *handle;
    void *context;
    struct buffer rewritten[MAX_STEPS];
    struct search searches[MAX_STEPS];
};

kvf_status steps_run(struct steps_run *run, struct span text, bool opens_text);
void steps_run_free(struct steps_run *run);

#endif
