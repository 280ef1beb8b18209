// What tokenizer.json needs beyond a config's settings. `object` may be any value, or NULL.
#ifndef KVFERRY_ENGINE_TOKENIZER_FIELDS_H
#define KVFERRY_ENGINE_TOKENIZER_FIELDS_H

#include "engine/checkpoint/settings.h"
#include "engine/tokenizer/unicode.h"

// Whether it is this very string. What is not a string counts as "".
bool field_is(const json_t *object, const char *name, const char *expected);

kvf_status field_text(const json_t *object, const char *name, struct span *text);
kvf_status field_list(const json_t *object, const char *name, json_t **list);

// The error for an object whose "type" we lack. `role` is "normalizer", "decoder" and so on.
kvf_status refuse_type(const json_t *object, const char *role);

// Empty for what is not a string.
static inline struct span span_of_json(const json_t *string)
{
    const char *text = json_string_value(string);
    return (struct span){text ? text : "", json_string_length(string)};
}

// For "%.*s" in a message, cut between two characters if it is long.
#define SPAN_SHOWN(span) span_shown_size(span), (span).text
int span_shown_size(struct span text);

#endif
