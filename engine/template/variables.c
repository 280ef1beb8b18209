#include "engine/template/variables.h"

static struct value from_json(struct work *work, const json_t *json);

static struct value container_from_json(struct work *work, json_t *json)
{
    struct value result = json_is_array(json) ? EMPTY_LIST : dict_new(work);
    work_enter(work);
    for (size_t i = 0; i < json_array_size(json); i++) {
        list_push(work, &result, from_json(work, json_array_get(json, i)));
    }
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        struct value key = value_string(json_object_iter_key(at));
        dict_set(work, result.dict, key, from_json(work, json_object_iter_value(at)));
    }
    work_leave(work);
    return result;
}

static struct value from_json(struct work *work, const json_t *json)
{
    switch (json_typeof(json)) {
    case JSON_NULL:
        return NONE_VALUE;
    case JSON_TRUE:
    case JSON_FALSE:
        return value_boolean(json_is_true(json));
    case JSON_INTEGER:
        return value_integer(json_integer_value(json));
    case JSON_REAL:
        return value_real(json_real_value(json));
    case JSON_STRING:
        return value_bytes(json_string_value(json), json_string_length(json));
    default:
        return container_from_json(work, (json_t *)json); // jansson's iterators lack the const
    }
}

// Drops a message's nulls and offers its reasoning under both usual names.
static struct value prepare_message(struct work *work, const struct dict *given)
{
    static const char *const reasoning_keys[] = {"reasoning_content", "thinking", "reasoning"};
    struct value reasoning = NONE_VALUE;
    for (size_t i = 0; reasoning.kind == VALUE_NONE && i < COUNT_OF(reasoning_keys); i++) {
        const struct value *found = dict_find(work, given, value_string(reasoning_keys[i]));
        reasoning = found ? *found : reasoning;
    }
    struct value message = dict_new(work);
    if (reasoning.kind != VALUE_NONE) {
        dict_set(work, message.dict, value_string("thinking"), reasoning);
    }
    for (size_t i = 0; i < given->keys.size; i++) {
        if (given->values.items[i].kind != VALUE_NONE) {
            dict_set(work, message.dict, given->keys.items[i], given->values.items[i]);
        }
    }
    if (reasoning.kind != VALUE_NONE) {
        dict_set(work, message.dict, value_string("reasoning_content"), reasoning);
    }
    return message;
}

static void prepare_messages(struct work *work, struct dict *variables)
{
    const struct value *given = dict_find(work, variables, value_string("messages"));
    if (!given || given->kind != VALUE_LIST || given->size == 0) {
        WORK_FAIL(work, "messages must be a list of at least one message");
    }
    struct value messages = EMPTY_LIST;
    for (size_t i = 0; i < given->size; i++) {
        if (given->items[i].kind != VALUE_DICT) {
            WORK_FAIL(work, "messages[%zu] must be an object", i);
        }
        list_push(work, &messages, prepare_message(work, given->items[i].dict));
    }
    dict_set(work, variables, value_string("messages"), messages);
}

struct dict *template_variables(struct work *work, const json_t *special_tokens,
                                const json_t *request)
{
    struct dict *variables = from_json(work, special_tokens).dict;
    dict_set(work, variables, value_string("tools"), NONE_VALUE);
    dict_set(work, variables, value_string("documents"), NONE_VALUE);
    dict_set(work, variables, value_string("add_generation_prompt"), value_boolean(false));
    const struct dict *given = from_json(work, request).dict;
    for (size_t i = 0; i < given->keys.size; i++) {
        dict_set(work, variables, given->keys.items[i], given->values.items[i]);
    }
    prepare_messages(work, variables);
    return variables;
}
