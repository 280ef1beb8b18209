// The methods of strings and dicts.
#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/strings.h"

enum dict_view {
    VIEW_KEYS,
    VIEW_VALUES,
    VIEW_ITEMS,
};

static struct value strip(const struct call *call)
{
    return string_strip(call->work, call_string(call, call->self),
                        call_optional_string(call, call->arguments[0]), call->builtin->variant);
}

static struct value change_case(const struct call *call)
{
    return string_change_case(call->work, call_string(call, call->self), call->builtin->variant);
}

static struct value split(const struct call *call)
{
    return string_split(call->work, call_string(call, call->self),
                        call_optional_string(call, call->arguments[0]),
                        call_integer(call, call->arguments[1], -1));
}

static struct value split_lines(const struct call *call)
{
    return string_lines(call->work, call_string(call, call->self));
}

static struct value replace(const struct call *call)
{
    return string_replace(
        call->work, call_string(call, call->self), call_string(call, call->arguments[0]),
        call_string(call, call->arguments[1]), call_integer(call, call->arguments[2], -1));
}

static bool has_affix(const struct call *call, struct value affix)
{
    struct value string = call_string(call, call->self);
    if (call_string(call, affix).size > string.size) {
        return false;
    }
    size_t start = call->builtin->variant == SIDE_LEFT ? 0 : string.size - affix.size;
    return value_equal(call->work, string_part(string, start, start + affix.size), affix);
}

static struct value has_any_affix(const struct call *call)
{
    struct value affixes = call->arguments[0];
    if (affixes.kind != VALUE_TUPLE) {
        return value_boolean(has_affix(call, affixes));
    }
    bool found = false;
    for (size_t i = 0; !found && i < affixes.size; i++) {
        work_step(call->work, 0);
        found = has_affix(call, affixes.items[i]);
    }
    return value_boolean(found);
}

static struct value remove_affix(const struct call *call)
{
    size_t size = has_affix(call, call->arguments[0]) ? call->arguments[0].size : 0;
    size_t start = call->builtin->variant == SIDE_LEFT ? size : 0;
    return string_part(call->self, start, start + call->self.size - size);
}

static struct value find(const struct call *call)
{
    struct value string = call_string(call, call->self);
    size_t offset = string_find(call->work, string, call_string(call, call->arguments[0]), 0);
    if (offset == NOT_FOUND) {
        return value_integer(-1);
    }
    return value_integer((int64_t)string_length(call->work, string_part(string, 0, offset)));
}

static struct value join(const struct call *call)
{
    struct value separator = call_string(call, call->self);
    struct value list = value_iterate(call->work, call->arguments[0]);
    struct value result = EMPTY_STRING;
    for (size_t i = 0; i < list.size; i++) {
        string_append(call->work, &result, i > 0 ? separator : EMPTY_STRING);
        string_append(call->work, &result, call_string(call, list.items[i]));
    }
    return result;
}

static const struct dict *own_dict(const struct call *call)
{
    if (call->self.kind != VALUE_DICT) {
        value_reject(call->work, call->self, call->builtin->name);
    }
    return call->self.dict;
}

static struct value get(const struct call *call)
{
    const struct value *found = dict_find(call->work, own_dict(call), call->arguments[0]);
    if (found) {
        return *found;
    }
    return value_is_given(call->arguments[1]) ? call->arguments[1] : NONE_VALUE;
}

static struct value view(const struct call *call)
{
    const struct dict *dict = own_dict(call);
    struct value result = call->builtin->variant == VIEW_KEYS ? dict->keys : dict->values;
    if (call->builtin->variant == VIEW_ITEMS) {
        result = dict_pairs(call->work, dict);
    }
    result.kind = VALUE_VIEW;
    return result;
}

const struct builtin jinja_string_methods[] = {
    {"strip", "chars", strip, SIDE_BOTH},
    {"lstrip", "chars", strip, SIDE_LEFT},
    {"rstrip", "chars", strip, SIDE_RIGHT},
    {"lower", "", change_case, CASE_LOWER},
    {"upper", "", change_case, CASE_UPPER},
    {"capitalize", "", change_case, CASE_CAPITALIZE},
    {"title", "", change_case, CASE_TITLE},
    {"split", "sep maxsplit", split, 0},
    {"splitlines", "", split_lines, 0},
    {"replace", "old new count", replace, 0},
    {"startswith", "prefix", has_any_affix, SIDE_LEFT},
    {"endswith", "suffix", has_any_affix, SIDE_RIGHT},
    {"removeprefix", "prefix", remove_affix, SIDE_LEFT},
    {"removesuffix", "suffix", remove_affix, SIDE_RIGHT},
    {"find", "sub", find, 0},
    {"join", "iterable", join, 0},
    {0},
};

const struct builtin jinja_dict_methods[] = {
    {"get", "key default", get, 0},
    {"keys", "", view, VIEW_KEYS},
    {"values", "", view, VIEW_VALUES},
    {"items", "", view, VIEW_ITEMS},
    {0},
};
