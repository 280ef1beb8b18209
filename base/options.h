// Command-line flags, each with a KVFERRY_* variable as its default.
#ifndef KVFERRY_BASE_OPTIONS_H
#define KVFERRY_BASE_OPTIONS_H

#include <stdio.h>

#include "base/buffer.h"
#include "kvferry.h"

enum {
    MAX_LIST_ITEMS = 32
};

struct text_list {
    const char *items[MAX_LIST_ITEMS];
    size_t count;
    char *storage; // behind items that came from a variable; free() it
};

enum option_kind {
    OPTION_SWITCH, // bool
    OPTION_TEXT,   // const char *, pointing into the arguments
    OPTION_LIST,   // struct text_list; repeat the flag, or part the variable's items with ':'
    OPTION_SIZE,   // uint64_t, above 0
    OPTION_COUNT,  // uint64_t
};

// A table of these ends with {0}.
struct flag {
    // "disk-size" is --disk-size and KVFERRY_DISK_SIZE. "purge/model" is --model and
    // KVFERRY_PURGE_MODEL, for a flag that must not pick up a variable meant for another command.
    const char *name;
    enum option_kind kind;
    size_t offset; // of its value in the structure being filled
    const char *value_name;
    const char *help;
};

// `arguments` ends with NULL. Values that are not given keep what `values` holds. Words that
// belong to no flag go to `operands`, or are an error if that is NULL. Only a list may be repeated.
kvf_status options_parse(const struct flag *flags, const char *const *arguments, void *values,
                         struct text_list *operands);

// Deals out the arguments as two lists of `const char *` that end with NULL: to `others` the flags
// that only `other_flags` has, with their values, and the rest to `own`.
kvf_status options_split(const struct flag *own_flags, const struct flag *other_flags,
                         const char *const *arguments, struct buffer *own, struct buffer *others);
void options_print_help(const struct flag *flags, FILE *out);
void options_print_variables(const struct flag *flags, FILE *out);

#endif
