#include "engine/template/jinja/builtins.h"

const struct builtin *builtin_find(const struct builtin *table, struct value name)
{
    while (table->name && !value_is_string(name, table->name)) {
        table++;
    }
    return table->name ? table : NULL;
}

static const struct builtin *require(struct work *work, const char *what, struct value name,
                                     const struct builtin *table, const struct builtin *other_table)
{
    if (name.kind != VALUE_STRING) {
        value_reject(work, name, "the name of a filter or a test");
    }
    const struct builtin *builtin = builtin_find(table, name);
    if (!builtin && other_table) {
        builtin = builtin_find(other_table, name);
    }
    if (!builtin) {
        WORK_REFUSE(work, "the %s '%.*s'", what, STRING_ARGUMENTS(name));
    }
    return builtin;
}

const struct builtin *builtin_filter(struct work *work, struct value name)
{
    return require(work, "filter", name, jinja_filters, jinja_sequence_filters);
}

const struct builtin *builtin_test(struct work *work, struct value name)
{
    return require(work, "test", name, jinja_tests, NULL);
}

const struct builtin *builtin_method(struct work *work, struct value name)
{
    return require(work, "method", name, jinja_string_methods, jinja_dict_methods);
}

size_t builtin_slot(struct work *work, const struct builtin *builtin, struct value keyword,
                    size_t position)
{
    bool is_named = keyword.kind == VALUE_STRING;
    const char *name = builtin->parameters;
    for (size_t slot = 0; *name; slot++) {
        size_t size = strcspn(name, " ");
        if (is_named ? value_equal(work, keyword, value_bytes(name, size)) : slot == position) {
            ASSERT(slot < MAX_PARAMETERS);
            return slot;
        }
        name += size + (name[size] == ' ');
    }
    if (is_named) {
        WORK_REFUSE(work, "the argument '%.*s' of '%s'", STRING_ARGUMENTS(keyword), builtin->name);
    }
    WORK_REFUSE(work, "argument %zu of '%s'", position + 1, builtin->name);
}

struct value builtin_apply(struct work *work, const struct builtin *builtin, struct value self,
                           struct value positional, struct value named)
{
    struct call call = {
        .work = work, .builtin = builtin, .self = self, .positional = positional, .named = named};
    for (size_t i = 0; builtin->parameters && i < positional.size; i++) {
        call.arguments[builtin_slot(work, builtin, NONE_VALUE, i)] = positional.items[i];
    }
    for (size_t i = 0; builtin->parameters && i < named.dict->keys.size; i++) {
        size_t slot = builtin_slot(work, builtin, named.dict->keys.items[i], 0);
        call.arguments[slot] = named.dict->values.items[i];
    }
    work_enter(work);
    struct value result = builtin->run(&call);
    work_leave(work);
    return result;
}

struct value call_string(const struct call *call, struct value value)
{
    if (value.kind != VALUE_STRING) {
        value_reject(call->work, value, call->builtin->name);
    }
    return value;
}

struct value call_optional_string(const struct call *call, struct value value)
{
    return value_is_given(value) && value.kind != VALUE_NONE ? call_string(call, value)
                                                             : NONE_VALUE;
}

int64_t call_integer(const struct call *call, struct value value, int64_t fallback)
{
    if (!value_is_given(value) || value.kind == VALUE_NONE) {
        return fallback;
    }
    if (!value_is_integral(value)) {
        value_reject(call->work, value, call->builtin->name);
    }
    return value.integer;
}
