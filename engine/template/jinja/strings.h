// What Python does with strings. Offsets count bytes; lengths and indices count code points.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_STRINGS_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_STRINGS_H

#include "engine/template/jinja/value.h"

#define NOT_FOUND SIZE_MAX

enum string_side {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = SIDE_LEFT | SIDE_RIGHT,
};

enum string_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE,        // Python's: a word is a run of letters
    CASE_TITLE_FILTER, // Jinja's: a word follows a space, a hyphen or an opening bracket
};

bool code_point_is_one_of(int32_t code, const char *ascii_characters);
bool code_point_ends_line(int32_t code);
bool code_point_is_space(int32_t code);

// Returns the code point at `*offset`, or -1 for a byte that starts none, and moves past it.
int32_t string_next(struct work *work, struct value string, size_t *offset);
void string_append_code_point(struct work *work, struct value *string, int32_t code);
struct value string_part(struct value string, size_t start_offset, size_t end_offset);
size_t string_length(struct work *work, struct value string);
size_t string_offset(struct work *work, struct value string, size_t index);
size_t string_last_offset(struct value string); // which must not be empty
size_t string_find(struct work *work, struct value string, struct value part, size_t from_offset);

// Where `characters` or `separator` is not a string, these work on white space. A negative count
// is no limit.
struct value string_strip(struct work *work, struct value string, struct value characters,
                          enum string_side sides);
struct value string_split(struct work *work, struct value string, struct value separator,
                          int64_t max_splits);
struct value string_replace(struct work *work, struct value string, struct value old,
                            struct value replacement, int64_t max_count);
struct value string_lines(struct work *work, struct value string);
struct value string_change_case(struct work *work, struct value string, enum string_case style);

// Escapes HTML, unless the string is markup already.
struct value string_escape(struct work *work, struct value string);

// A copy with a NUL behind it.
const char *string_terminated(struct work *work, struct value string);

#endif
