#include "engine/template/jinja/value.h"

#include "engine/template/jinja/strings.h"

enum {
    MAX_STRING_MIB = 64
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
