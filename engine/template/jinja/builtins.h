// Operators, filters, tests, methods and global functions. All are called in the same way.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_BUILTINS_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_BUILTINS_H

#include "engine/template/jinja/value.h"

enum {
    MAX_PARAMETERS = 4
};

// As `parameters`: the builtin sorts out `positional` and `named` for itself.
#define ANY_ARGUMENTS NULL

struct call {
    struct work *work;
    const struct builtin *builtin;
    struct value self; // what stands before the operator, the bar, the `is` or the dot
    struct value arguments[MAX_PARAMETERS];
    struct value positional; // a list
    struct value named;      // a dict
};

// A table of these ends with {0}.
struct builtin {
    const char *name;
    const char *parameters; // their names, parted by spaces
    struct value (*run)(const struct call *call);
    int variant; // tells apart the builtins that share `run`
};

extern const struct builtin jinja_operators[];
extern const struct builtin jinja_filters[];
extern const struct builtin jinja_sequence_filters[];
extern const struct builtin jinja_tests[];
extern const struct builtin jinja_string_methods[];
extern const struct builtin jinja_dict_methods[];
extern const struct builtin jinja_functions[];

// NULL if there is none.
const struct builtin *builtin_find(const struct builtin *table, struct value name);

// These refuse a name that they do not know. Comparisons are both tests and operators.
const struct builtin *builtin_filter(struct work *work, struct value name);
const struct builtin *builtin_test(struct work *work, struct value name);
const struct builtin *builtin_method(struct work *work, struct value name);

// Where in `arguments` an argument goes: by `keyword` if that is a string, or else by `position`.
size_t builtin_slot(struct work *work, const struct builtin *builtin, struct value keyword,
                    size_t position);
struct value builtin_apply(struct work *work, const struct builtin *builtin, struct value self,
                           struct value positional, struct value named);

// These fail unless `value` is of the kind. The last two also take none, or nothing.
struct value call_string(const struct call *call, struct value value);
struct value call_optional_string(const struct call *call, struct value value);
int64_t call_integer(const struct call *call, struct value value, int64_t fallback);

// `subject.name`, `subject[key]` and `subject[start:stop:step]`.
struct value value_attribute(struct work *work, struct value subject, struct value name);
struct value value_item(struct work *work, struct value subject, struct value key);
struct value value_slice(const struct call *call);

#endif
