// Python's values, as far as a template can see them. They are copied freely; what they point to
// belongs to a work, and only a namespace or an iterator ever changes.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_VALUE_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_VALUE_H

#include <stdbool.h>
#include <string.h>

#include "engine/template/jinja/work.h"

enum value_kind {
    VALUE_UNDEFINED, // bytes and size name what was missing; {0} is an argument that was left out
    VALUE_NONE,
    VALUE_BOOLEAN,   // integer
    VALUE_INTEGER,   // integer
    VALUE_REAL,      // real
    VALUE_STRING,    // bytes, size: UTF-8, which may hold NULs and has none behind it
    VALUE_LIST,      // items, size
    VALUE_TUPLE,     // items, size
    VALUE_VIEW,      // items, size: a range, or a dict's keys, values or items
    VALUE_ITERATOR,  // pending: the list of what it has yet to yield
    VALUE_DICT,      // dict
    VALUE_NAMESPACE, // dict
    VALUE_LOOP,      // loop
    VALUE_MACRO,     // macro
    VALUE_FUNCTION,  // function, which is NULL for a method that is named but not called
};

struct value {
    enum value_kind kind;
    bool is_markup; // a string marked `safe`, which escapes the strings that are added to it
    size_t size;
    union {
        int64_t integer;
        double real;
        const char *bytes;
        const struct value *items;
        struct value *pending;
        struct dict *dict;
        struct loop *loop;
        const struct macro *macro;
        const struct builtin *function;
    };
    struct room *room; // spare memory behind a string or a list, or NULL
};

struct dict {
    struct value keys; // lists, in order of insertion
    struct value values;
    uint32_t *slots; // a hash table of positions, counted from 1
    size_t slot_count;
};

#define NONE_VALUE ((struct value){.kind = VALUE_NONE})
#define EMPTY_STRING ((struct value){.kind = VALUE_STRING, .bytes = ""})
#define EMPTY_LIST ((struct value){.kind = VALUE_LIST})

// The arguments for "%.*s".
#define STRING_ARGUMENTS(string) (int)(string).size, (string).bytes

static inline struct value value_boolean(bool truth)
{
    return (struct value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline struct value value_integer(int64_t integer)
{
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline struct value value_real(double real)
{
    return (struct value){.kind = VALUE_REAL, .real = real};
}

// Neither of these copies the text.
static inline struct value value_bytes(const char *bytes, size_t size)
{
    return (struct value){.kind = VALUE_STRING, .bytes = bytes, .size = size};
}

static inline struct value value_string(const char *text)
{
    return value_bytes(text, strlen(text));
}

bool value_is_string(struct value value, const char *text);
bool value_is_given(struct value argument);
bool value_is_integral(struct value value); // a boolean is a number, too
bool value_is_number(struct value value);
bool value_has_items(struct value value); // a list, a tuple or a view
bool value_is_true(struct value value);
double value_as_real(struct value number);

// What a look-up of `key` gives when there is nothing.
struct value value_undefined(struct value key);

// Fails, saying that `value` does not suit `purpose`.
__attribute__((noreturn)) void value_reject(struct work *work, struct value value,
                                            const char *purpose);

// These leave every copy of the old value as it was, and take amortised constant time for each
// byte or item added. So `total = total + piece` in a loop is linear.
void string_append(struct work *work, struct value *string, struct value more);
void list_extend(struct work *work, struct value *list, const struct value *items, size_t count);
void list_push(struct work *work, struct value *list, struct value item);

struct value dict_new(struct work *work);
void dict_set(struct work *work, struct dict *dict, struct value key, struct value value);

// NULL if there is no such key.
const struct value *dict_find(struct work *work, const struct dict *dict, struct value key);

// A list of (key, value) tuples.
struct value dict_pairs(struct work *work, const struct dict *dict);

// A list of what iterating over `value` yields. It uses an iterator up.
struct value value_iterate(struct work *work, struct value value);
struct value value_iterator(struct work *work, struct value list);

bool value_equal(struct work *work, struct value a, struct value b);
bool value_less(struct work *work, struct value a, struct value b);

// The positions of a list's items in ascending or descending order, as a list. It is stable.
struct value list_order(struct work *work, struct value list, bool descending);

#endif
