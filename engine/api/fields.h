// Reads the fields of a JSON object by type and range. A null is as good as an absent field.
//
// A field that is wrong sets the problem and reads as its fallback.
#ifndef KVFERRY_ENGINE_API_FIELDS_H
#define KVFERRY_ENGINE_API_FIELDS_H

#include "engine/api/json.h"
#include "engine/api/problem.h"

enum {
    MAX_FIELDS_READ = 48
};

// Set the first three members and zero the rest.
struct fields {
    json_t *object;
    const char *path; // of the object, such as "messages[2]"; NULL for the body
    struct problem *problem;
    const char *read[MAX_FIELDS_READ];
    size_t read_count;
};

struct field_name {
    char text[128];
};

PRINTF_LIKE(1) struct field_name field_name_format(const char *format, ...);

// With the path before it.
struct field_name field_name(const struct fields *fields, const char *name);

// Values are the object's. These give NULL for a field that is absent or wrong.
json_t *field_any(struct fields *fields, const char *name);
json_t *field_typed(struct fields *fields, const char *name, json_type type);
json_t *field_required(struct fields *fields, const char *name, json_type type);
json_t *field_array(struct fields *fields, const char *name, size_t max_count);
const char *field_string(struct fields *fields, const char *name); // without NULs

bool field_bool(struct fields *fields, const char *name, bool fallback);
int64_t field_integer(struct fields *fields, const char *name, int64_t low, int64_t high,
                      int64_t fallback);
float field_number(struct fields *fields, const char *name, double low, double high,
                   float fallback);

// `type` is JSON_OBJECT, JSON_ARRAY or JSON_STRING.
bool check_type(const json_t *value, json_type type, const char *name, struct problem *problem);

// Appends an array's token ids, as uint32_t, if all are below `vocabulary_size`.
void read_token_ids(const json_t *array, const char *name, uint32_t vocabulary_size,
                    struct buffer *tokens, struct problem *problem);

// Refuses the fields that were not read, unless they could not change the answer.
void fields_refuse_rest(struct fields *fields);

#endif
