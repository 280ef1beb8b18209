// Equality and order of values.
#include "engine/template/jinja/value.h"

// How many leading items are equal.
static size_t common_items(struct work *work, struct value a, struct value b)
{
    size_t count = 0;
    work_enter(work);
    while (count < MIN(a.size, b.size) && value_equal(work, a.items[count], b.items[count])) {
        count++;
    }
    work_leave(work);
    return count;
}

static bool dicts_equal(struct work *work, const struct dict *a, const struct dict *b)
{
    bool equal = a->keys.size == b->keys.size;
    work_enter(work);
    for (size_t i = 0; equal && i < a->keys.size; i++) {
        const struct value *other = dict_find(work, b, a->keys.items[i]);
        equal = other && value_equal(work, a->values.items[i], *other);
    }
    work_leave(work);
    return equal;
}

// UTF-8 sorts by bytes as it does by code points.
static int compare_strings(struct work *work, struct value a, struct value b)
{
    size_t size = MIN(a.size, b.size);
    work_step(work, size);
    int order = memcmp(a.bytes, b.bytes, size);
    return order != 0 ? order : (a.size > b.size) - (a.size < b.size);
}

bool value_equal(struct work *work, struct value a, struct value b)
{
    work_step(work, 0);
    if (value_is_integral(a) && value_is_integral(b)) {
        return a.integer == b.integer;
    }
    if (value_is_number(a) && value_is_number(b)) {
        return value_as_real(a) == value_as_real(b);
    }
    if (a.kind != b.kind) {
        return false;
    }
    if (a.kind == VALUE_STRING) {
        return a.size == b.size && compare_strings(work, a, b) == 0;
    }
    if (value_has_items(a)) {
        return a.size == b.size && common_items(work, a, b) == a.size;
    }
    if (a.kind == VALUE_DICT) {
        return dicts_equal(work, a.dict, b.dict);
    }
    return a.kind == VALUE_UNDEFINED || a.kind == VALUE_NONE || a.bytes == b.bytes;
}

bool value_less(struct work *work, struct value a, struct value b)
{
    if (value_is_integral(a) && value_is_integral(b)) {
        return a.integer < b.integer;
    }
    if (value_is_number(a) && value_is_number(b)) {
        return value_as_real(a) < value_as_real(b);
    }
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        return compare_strings(work, a, b) < 0;
    }
    if (a.kind != b.kind || !value_has_items(a)) {
        value_reject(work, value_is_number(a) ? b : a, "this comparison");
    }
    size_t common = common_items(work, a, b);
    if (common == MIN(a.size, b.size)) {
        return a.size < b.size;
    }
    work_enter(work);
    bool less = value_less(work, a.items[common], b.items[common]);
    work_leave(work);
    return less;
}
