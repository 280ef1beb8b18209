// JSON from strangers and for them, on jansson.
#ifndef KVFERRY_ENGINE_API_JSON_H
#define KVFERRY_ENGINE_API_JSON_H

#include <jansson.h>

#include "base/buffer.h"
#include "kvferry.h"

enum {
    MAX_JSON_DEPTH = 64,
    MAX_JSON_CONTAINERS = 100000 // parsed, "{}" takes 70 times its size
};

// Reads an object within those limits. Its strings may hold NULs.
kvf_status read_json_object(const char *text, size_t size_bytes, json_t **object);

// Appends `value` and frees it. NULL, from an allocation that failed, makes `out` fail.
void write_json(json_t *value, struct buffer *out);

// Likewise, but numbers keep all the digits of a double, and not just those of a float.
void write_json_exactly(json_t *value, struct buffer *out);

// A string of any bytes: those that are not UTF-8 become U+FFFD.
json_t *text_to_json(const void *text, size_t size_bytes);

// Whether `value` is a string that equals `text`.
bool json_is_text(const json_t *value, const char *text);

// These take over both arguments and return the container, or NULL if either is NULL or memory
// runs out. So only the end of a chain of them needs a check.
json_t *with_member(json_t *object, const char *name, json_t *value);
json_t *with_item(json_t *array, json_t *value);

#endif
