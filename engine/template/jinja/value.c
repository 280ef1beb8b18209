#include "engine/template/jinja/value.h"

#include <xxhash.h>

#include "engine/template/jinja/strings.h"

enum {
    MAX_STRING_MIB = 64,
    FIRST_SLOT_COUNT = 8,
};

// Only a value that ends at `end` may grow into the rest.
struct room {
    char *end;
    char *limit;
};

bool value_is_string(struct value value, const char *text)
{
    return value.kind == VALUE_STRING && value.size == strlen(text) &&
           memcmp(value.bytes, text, value.size) == 0;
}

bool value_is_given(struct value argument)
{
    return argument.kind != VALUE_UNDEFINED || argument.bytes;
}

bool value_is_integral(struct value value)
{
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}

bool value_is_number(struct value value)
{
    return value_is_integral(value) || value.kind == VALUE_REAL;
}

bool value_has_items(struct value value)
{
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_VIEW;
}

double value_as_real(struct value number)
{
    return number.kind == VALUE_REAL ? number.real : (double)number.integer;
}

bool value_is_true(struct value value)
{
    if (value_is_number(value)) {
        return value_as_real(value) != 0;
    }
    if (value.kind == VALUE_STRING || value_has_items(value)) {
        return value.size > 0;
    }
    if (value.kind == VALUE_DICT) {
        return value.dict->keys.size > 0;
    }
    return value.kind != VALUE_UNDEFINED && value.kind != VALUE_NONE;
}

struct value value_undefined(struct value key)
{
    struct value name = key.kind == VALUE_STRING ? key : value_string("an item");
    return (struct value){.kind = VALUE_UNDEFINED, .bytes = name.bytes, .size = name.size};
}

void value_reject(struct work *work, struct value value, const char *purpose)
{
    static const char *const names[] = {
        [VALUE_UNDEFINED] = "a missing argument",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_VIEW] = "a range or a view of a dict",
        [VALUE_ITERATOR] = "an iterator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    if (value.kind == VALUE_UNDEFINED && value.bytes) {
        WORK_FAIL(work, "'%.*s' is undefined", STRING_ARGUMENTS(value));
    }
    WORK_FAIL(work, "%s does not suit %s", names[value.kind], purpose);
}

static void grow(struct work *work, struct value *value, const void *more, size_t count,
                 size_t item_bytes)
{
    size_t old_bytes = value->size * item_bytes;
    size_t more_bytes = count * item_bytes;
    work_step(work, more_bytes);
    if (count == 0) {
        return;
    }
    struct room *room = value->room;
    if (!room || room->end != value->bytes + old_bytes ||
        (size_t)(room->limit - room->end) < more_bytes) {
        size_t capacity = 2 * (old_bytes + more_bytes);
        room = work_allocate(work, sizeof *room + capacity);
        char *start = (char *)(room + 1);
        if (old_bytes > 0) {
            memcpy(start, value->bytes, old_bytes);
        }
        *room = (struct room){.end = start + old_bytes, .limit = start + capacity};
        value->bytes = start;
        value->room = room;
    }
    memcpy(room->end, more, more_bytes);
    room->end += more_bytes;
    value->size += count;
}

void string_append(struct work *work, struct value *string, struct value more)
{
    if (string->size + more.size > MAX_STRING_MIB * MIB) {
        WORK_FAIL(work, "it makes a text of more than %d MiB", MAX_STRING_MIB);
    }
    grow(work, string, more.bytes, more.size, 1);
}

void list_extend(struct work *work, struct value *list, const struct value *items, size_t count)
{
    grow(work, list, items, count, sizeof *items);
}

void list_push(struct work *work, struct value *list, struct value item)
{
    list_extend(work, list, &item, 1);
}

// The slot that holds `key`, or the empty one where it belongs.
static uint32_t *find_slot(struct work *work, const struct dict *dict, struct value key)
{
    uint64_t hash = 0;
    if (key.kind == VALUE_STRING) {
        work_step(work, key.size);
        hash = XXH3_64bits(key.bytes, key.size);
    } else if (value_is_number(key)) {
        double real = value_as_real(key) + 0.0; // the sum turns -0 into 0
        hash = XXH3_64bits(&real, sizeof real);
    } else if (key.kind == VALUE_LIST || key.kind == VALUE_DICT) {
        value_reject(work, key, "a dict as a key");
    }
    for (;; hash++) {
        uint32_t *slot = &dict->slots[hash & (dict->slot_count - 1)];
        if (*slot == 0 || value_equal(work, dict->keys.items[*slot - 1], key)) {
            return slot;
        }
    }
}

static void make_slots(struct work *work, struct dict *dict, size_t count)
{
    dict->slots = work_allocate(work, count * sizeof *dict->slots);
    dict->slot_count = count;
    for (uint32_t i = 0; i < dict->keys.size; i++) {
        *find_slot(work, dict, dict->keys.items[i]) = i + 1;
    }
}

struct value dict_new(struct work *work)
{
    struct dict *dict = work_allocate(work, sizeof *dict);
    *dict = (struct dict){.keys = EMPTY_LIST, .values = EMPTY_LIST};
    make_slots(work, dict, FIRST_SLOT_COUNT);
    return (struct value){.kind = VALUE_DICT, .dict = dict};
}

void dict_set(struct work *work, struct dict *dict, struct value key, struct value value)
{
    uint32_t *slot = find_slot(work, dict, key);
    if (*slot > 0) {
        ((struct value *)dict->values.items)[*slot - 1] = value;
        return;
    }
    list_push(work, &dict->keys, key);
    list_push(work, &dict->values, value);
    *slot = (uint32_t)dict->keys.size;
    if (2 * dict->keys.size > dict->slot_count) {
        make_slots(work, dict, 4 * dict->slot_count);
    }
}

const struct value *dict_find(struct work *work, const struct dict *dict, struct value key)
{
    uint32_t position = *find_slot(work, dict, key);
    return position > 0 ? &dict->values.items[position - 1] : NULL;
}

struct value dict_pairs(struct work *work, const struct dict *dict)
{
    struct value pairs = EMPTY_LIST;
    for (size_t i = 0; i < dict->keys.size; i++) {
        struct value *pair = work_allocate(work, 2 * sizeof *pair);
        pair[0] = dict->keys.items[i];
        pair[1] = dict->values.items[i];
        list_push(work, &pairs, (struct value){.kind = VALUE_TUPLE, .items = pair, .size = 2});
    }
    return pairs;
}

struct value value_iterate(struct work *work, struct value value)
{
    struct value list = EMPTY_LIST;
    if (value_has_items(value)) {
        list = value;
        list.kind = VALUE_LIST;
    } else if (value.kind == VALUE_DICT) {
        list = value.dict->keys;
    } else if (value.kind == VALUE_ITERATOR) {
        list = *value.pending;
        *value.pending = EMPTY_LIST;
    } else if (value.kind == VALUE_STRING) {
        for (size_t start = 0, end = 0; start < value.size; start = end) {
            string_next(work, value, &end);
            list_push(work, &list, string_part(value, start, end));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        value_reject(work, value, "iteration");
    }
    return list;
}

struct value value_iterator(struct work *work, struct value list)
{
    struct value *pending = work_allocate(work, sizeof *pending);
    *pending = list;
    return (struct value){.kind = VALUE_ITERATOR, .pending = pending};
}

static struct value container_from_json(struct work *work, json_t *json)
{
    struct value result = json_is_array(json) ? EMPTY_LIST : dict_new(work);
    work_enter(work);
    for (size_t i = 0; i < json_array_size(json); i++) {
        list_push(work, &result, value_from_json(work, json_array_get(json, i)));
    }
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        struct value key = value_bytes(json_object_iter_key(at), json_object_iter_key_len(at));
        dict_set(work, result.dict, key, value_from_json(work, json_object_iter_value(at)));
    }
    work_leave(work);
    return result;
}

struct value value_from_json(struct work *work, const json_t *json)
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
