// tokenizer.json, parsed. The vocabulary and the merges are nearly all of it, and a jansson value
// for each would take most of the time to open, so those two are read into plain lists.
#ifndef KVFERRY_ENGINE_TOKENIZER_DESCRIPTION_H
#define KVFERRY_ENGINE_TOKENIZER_DESCRIPTION_H

#include <jansson.h>

#include "engine/tokenizer/unicode.h"
#include "kvferry.h"

#define NO_TOKEN UINT32_MAX

struct listed_token {
    struct span spelling;
    uint32_t id; // NO_TOKEN if it is too large to hold
};

// Neither side is empty.
struct listed_merge {
    struct span left;
    struct span right;
};

struct description {
    json_t *root;         // where the model's "vocab" object and "merges" list are empty
    struct buffer tokens; // struct listed_token
    struct buffer merges; // struct listed_merge
    struct buffer text;   // behind the spans
};

// Fills a zeroed structure. Free it whatever is returned.
kvf_status description_read(struct description *description, const char *folder);
void description_free(struct description *description);

#endif
