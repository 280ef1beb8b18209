// The filters that work on the items of a value.
#include <stdlib.h>

#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/print.h"
#include "engine/template/jinja/strings.h"

enum {
    REJECTS = 1,
    BY_ATTRIBUTE = 2,
};

static struct value to_list(const struct call *call)
{
    return value_iterate(call->work, call->self);
}

static struct value length(const struct call *call)
{
    if (call->self.kind == VALUE_ITERATOR) {
        value_reject(call->work, call->self, call->builtin->name);
    }
    bool is_string = call->self.kind == VALUE_STRING;
    size_t count = is_string ? string_length(call->work, call->self) : to_list(call).size;
    return value_integer((int64_t)count);
}

// The variant is the index.
static struct value end_item(const struct call *call)
{
    struct value list = call->self.kind == VALUE_STRING ? call->self : to_list(call);
    if (call->self.kind == VALUE_ITERATOR && list.size > 0) {
        *call->self.pending =
            (struct value){.kind = VALUE_LIST, .items = list.items + 1, .size = list.size - 1};
    }
    return value_item(call->work, list, value_integer(call->builtin->variant));
}

static struct value reverse(const struct call *call)
{
    bool is_string = call->self.kind == VALUE_STRING;
    struct call slice = *call;
    slice.self = is_string ? call->self : to_list(call);
    slice.arguments[2] = value_integer(-1);
    struct value reversed = value_slice(&slice);
    bool is_lazy = !is_string && call->self.kind != VALUE_ITERATOR;
    return is_lazy ? value_iterator(call->work, reversed) : reversed;
}

static struct value pairs_of(const struct call *call)
{
    if (call->self.kind != VALUE_DICT) {
        value_reject(call->work, call->self, call->builtin->name);
    }
    return dict_pairs(call->work, call->self.dict);
}

static struct value items(const struct call *call)
{
    return value_iterator(call->work,
                          call->self.kind == VALUE_UNDEFINED ? EMPTY_LIST : pairs_of(call));
}

// Follows a path such as "function.name" or "0" from each item of `list`. With no path, the items.
static struct value pluck(struct work *work, struct value list, struct value path,
                          struct value fallback)
{
    if (!value_is_given(path) || path.kind == VALUE_NONE) {
        return list;
    }
    struct value keys = string_split(work, value_to_string(work, path), value_string("."), -1);
    for (size_t level = 0; level < keys.size; level++) {
        struct value key = keys.items[level];
        const char *text = string_terminated(work, key);
        if (path.kind == VALUE_INTEGER ||
            (key.size > 0 && strspn(text, "0123456789") == key.size)) {
            key = value_integer(strtoll(text, NULL, 10));
        }
        struct value found = EMPTY_LIST;
        for (size_t i = 0; i < list.size; i++) {
            struct value item = value_item(work, list.items[i], key);
            bool falls_back = item.kind == VALUE_UNDEFINED && fallback.kind != VALUE_NONE;
            list_push(work, &found, falls_back ? fallback : item);
        }
        list = found;
    }
    return list;
}

static struct value sort_keys(struct work *work, struct value list, struct value case_sensitive,
                              struct value path)
{
    struct value keys = EMPTY_LIST;
    list = pluck(work, list, path, NONE_VALUE);
    for (size_t i = 0; i < list.size; i++) {
        struct value key = list.items[i];
        bool lowers = key.kind == VALUE_STRING && !value_is_true(case_sensitive);
        list_push(work, &keys, lowers ? string_change_case(work, key, CASE_LOWER) : key);
    }
    return keys;
}

static struct value sorted(struct work *work, struct value list, struct value keys, bool descending)
{
    struct value order = list_order(work, keys, descending);
    struct value result = EMPTY_LIST;
    for (size_t i = 0; i < list.size; i++) {
        list_push(work, &result, list.items[order.items[i].integer]);
    }
    return result;
}

// "a,b" sorts by a, then by b: the same as stable sorts from the last path to the first.
static struct value sort(const struct call *call)
{
    struct work *work = call->work;
    struct value list = to_list(call);
    struct value paths = {.kind = VALUE_LIST, .items = &call->arguments[2], .size = 1};
    if (call->arguments[2].kind == VALUE_STRING) {
        paths = string_split(work, call->arguments[2], value_string(","), -1);
    }
    for (size_t i = paths.size; i-- > 0;) {
        struct value keys = sort_keys(work, list, call->arguments[1], paths.items[i]);
        list = sorted(work, list, keys, value_is_true(call->arguments[0]));
    }
    return list;
}

static struct value sort_dict(const struct call *call)
{
    struct value pairs = pairs_of(call);
    struct value column = value_integer(value_is_string(call->arguments[1], "value"));
    struct value keys = sort_keys(call->work, pairs, call->arguments[0], column);
    return sorted(call->work, pairs, keys, value_is_true(call->arguments[2]));
}

// The variant says whether it is the greatest.
static struct value extreme(const struct call *call)
{
    struct value list = to_list(call);
    struct value keys = sort_keys(call->work, list, call->arguments[0], call->arguments[1]);
    list = sorted(call->work, list, keys, call->builtin->variant);
    return value_item(call->work, list, value_integer(0));
}

static struct value unique(const struct call *call)
{
    struct value list = to_list(call);
    struct value keys = sort_keys(call->work, list, call->arguments[0], call->arguments[1]);
    struct dict *firsts = dict_new(call->work).dict;
    for (size_t i = 0; i < keys.size; i++) {
        if (!dict_find(call->work, firsts, keys.items[i])) {
            dict_set(call->work, firsts, keys.items[i], list.items[i]);
        }
    }
    return value_iterator(call->work, firsts->values);
}

static struct value join(const struct call *call)
{
    struct value separator = value_to_string(call->work, call->arguments[0]);
    struct value list = pluck(call->work, to_list(call), call->arguments[1], NONE_VALUE);
    struct value result = EMPTY_STRING;
    for (size_t i = 0; i < list.size; i++) {
        string_append(call->work, &result, i > 0 ? separator : EMPTY_STRING);
        string_append(call->work, &result, value_to_string(call->work, list.items[i]));
    }
    return result;
}

// Applies the filter or test that the positional argument at `position` names to each item, with
// the arguments that follow.
static struct value apply_to_each(const struct call *call, struct value list, size_t position,
                                  const struct builtin *(*find)(struct work *, struct value))
{
    const struct builtin *builtin = find(call->work, call->positional.items[position]);
    struct value rest = {.kind = VALUE_LIST,
                         .items = call->positional.items + position + 1,
                         .size = call->positional.size - position - 1};
    struct value results = EMPTY_LIST;
    for (size_t i = 0; i < list.size; i++) {
        list_push(call->work, &results,
                  builtin_apply(call->work, builtin, list.items[i], rest, call->named));
    }
    return results;
}

// Like select, it takes anything false, none too, as empty.
static struct value map(const struct call *call)
{
    struct work *work = call->work;
    struct value list = value_is_true(call->self) ? to_list(call) : EMPTY_LIST;
    if (call->positional.size > 0) {
        return value_iterator(work, apply_to_each(call, list, 0, builtin_filter));
    }
    const struct value *path = dict_find(work, call->named.dict, value_string("attribute"));
    const struct value *fallback = dict_find(work, call->named.dict, value_string("default"));
    if (!path) {
        WORK_FAIL(work, "map needs a filter or an attribute");
    }
    return value_iterator(work, pluck(work, list, *path, fallback ? *fallback : NONE_VALUE));
}

static struct value select_items(const struct call *call)
{
    struct value list = value_is_true(call->self) ? to_list(call) : EMPTY_LIST;
    struct value verdicts = list;
    size_t position = 0;
    if (call->builtin->variant & BY_ATTRIBUTE) {
        if (call->positional.size == 0) {
            WORK_FAIL(call->work, "%s needs an attribute", call->builtin->name);
        }
        verdicts = pluck(call->work, list, call->positional.items[position++], NONE_VALUE);
    }
    if (position < call->positional.size) {
        verdicts = apply_to_each(call, verdicts, position, builtin_test);
    }
    struct value chosen = EMPTY_LIST;
    for (size_t i = 0; i < verdicts.size; i++) {
        work_step(call->work, 0);
        if (value_is_true(verdicts.items[i]) != (call->builtin->variant & REJECTS)) {
            list_push(call->work, &chosen, list.items[i]);
        }
    }
    return value_iterator(call->work, chosen);
}

const struct builtin jinja_sequence_filters[] = {
    {"list", "", to_list, 0},
    {"length", "", length, 0},
    {"count", "", length, 0},
    {"first", "", end_item, 0},
    {"last", "", end_item, -1},
    {"reverse", "", reverse, 0},
    {"items", "", items, 0},
    {"sort", "reverse case_sensitive attribute", sort, 0},
    {"dictsort", "case_sensitive by reverse", sort_dict, 0},
    {"min", "case_sensitive attribute", extreme, false},
    {"max", "case_sensitive attribute", extreme, true},
    {"unique", "case_sensitive attribute", unique, 0},
    {"join", "d attribute", join, 0},
    {"map", ANY_ARGUMENTS, map, 0},
    {"select", ANY_ARGUMENTS, select_items, 0},
    {"reject", ANY_ARGUMENTS, select_items, REJECTS},
    {"selectattr", ANY_ARGUMENTS, select_items, BY_ATTRIBUTE},
    {"rejectattr", ANY_ARGUMENTS, select_items, BY_ATTRIBUTE | REJECTS},
    {0},
};
