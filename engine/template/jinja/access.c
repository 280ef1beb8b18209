// Attributes, items and slices.
#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/strings.h"

// Python's methods hide a dict's items of the same name: `schema.items` is the method. The sandbox
// turns those that would change a dict into undefined.
static bool find_method(struct value subject, struct value name, struct value *method)
{
    static const char *const changers[] = {"clear", "pop", "popitem", "setdefault", "update"};
    *method = (struct value){.kind = VALUE_FUNCTION};
    if (subject.kind != VALUE_DICT) {
        return subject.kind == VALUE_STRING && builtin_find(jinja_string_methods, name);
    }
    for (size_t i = 0; i < COUNT_OF(changers); i++) {
        if (value_is_string(name, changers[i])) {
            *method = value_undefined(name);
            return true;
        }
    }
    return builtin_find(jinja_dict_methods, name);
}

static size_t length_of(struct work *work, struct value sequence)
{
    return sequence.kind == VALUE_STRING ? string_length(work, sequence) : sequence.size;
}

// Shares the memory of `sequence`.
static struct value part_of(struct work *work, struct value sequence, size_t start, size_t count)
{
    if (sequence.kind == VALUE_STRING) {
        sequence = string_part(sequence, string_offset(work, sequence, start), sequence.size);
        return string_part(sequence, 0, string_offset(work, sequence, count));
    }
    if (count == 0) {
        return (struct value){.kind = sequence.kind};
    }
    sequence.items += start;
    sequence.size = count;
    return sequence;
}

static struct value find_item(struct work *work, struct value subject, struct value key)
{
    if (subject.kind == VALUE_UNDEFINED) {
        value_reject(work, subject, "a look-up");
    }
    if (subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE) {
        bool is_key = key.kind != VALUE_LIST && key.kind != VALUE_DICT;
        const struct value *found = is_key ? dict_find(work, subject.dict, key) : NULL;
        return found ? *found : value_undefined(key);
    }
    if (value_is_integral(key) && (subject.kind == VALUE_STRING || value_has_items(subject))) {
        int64_t length = (int64_t)length_of(work, subject);
        int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length) {
            return subject.kind == VALUE_STRING ? part_of(work, subject, index, 1)
                                                : subject.items[index];
        }
    }
    return value_undefined(key);
}

struct value value_attribute(struct work *work, struct value subject, struct value name)
{
    struct value method;
    return find_method(subject, name, &method) ? method : find_item(work, subject, name);
}

struct value value_item(struct work *work, struct value subject, struct value key)
{
    struct value method;
    struct value item = find_item(work, subject, key);
    return item.kind == VALUE_UNDEFINED && find_method(subject, key, &method) ? method : item;
}

static int64_t slice_bound(int64_t index, int64_t length, int64_t step)
{
    int64_t lowest = step < 0 ? -1 : 0;
    return index < 0 ? MAX(index + length, lowest) : MIN(index, length + lowest);
}

struct value value_slice(const struct call *call)
{
    struct work *work = call->work;
    struct value sequence = call->self;
    if (sequence.kind != VALUE_STRING && !value_has_items(sequence)) {
        value_reject(work, sequence, call->builtin->name);
    }
    int64_t length = (int64_t)length_of(work, sequence);
    int64_t step = call_integer(call, call->arguments[2], 1);
    if (step == 0) {
        WORK_FAIL(work, "the step of a slice is 0");
    }
    step = MIN(step, length + 1); // so that adding it cannot overflow
    step = MAX(step, -length - 1);
    int64_t start = call_integer(call, call->arguments[0], step < 0 ? INT64_MAX : 0);
    int64_t stop = call_integer(call, call->arguments[1], step < 0 ? INT64_MIN : INT64_MAX);
    start = slice_bound(start, length, step);
    stop = slice_bound(stop, length, step);
    if (step == 1) {
        return part_of(work, sequence, start, MAX(stop - start, 0));
    }
    struct value list = value_iterate(work, sequence);
    struct value result = part_of(work, sequence, 0, 0);
    for (int64_t i = start; i >= 0 && (size_t)i < list.size && (step < 0 ? i > stop : i < stop);
         i += step) {
        if (result.kind == VALUE_STRING) {
            string_append(work, &result, list.items[i]);
        } else {
            list_push(work, &result, list.items[i]);
        }
    }
    return result;
}
