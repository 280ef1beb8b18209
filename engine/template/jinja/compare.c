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

// A merge sort. qsort is not stable, and a comparison that fails could not jump out of it.
struct value list_order(struct work *work, struct value list, bool descending)
{
    struct value *from = work_allocate(work, list.size * sizeof *from);
    struct value *to = work_allocate(work, list.size * sizeof *to);
    for (size_t i = 0; i < list.size; i++) {
        from[i] = value_integer((int64_t)i);
    }
    for (size_t width = 1; width < list.size; width *= 2) {
        for (size_t start = 0; start < list.size; start += 2 * width) {
            size_t middle = MIN(start + width, list.size);
            size_t end = MIN(middle + width, list.size);
            for (size_t at = start, left = start, right = middle; at < end; at++) {
                bool takes_right = left == middle;
                if (left < middle && right < end) {
                    struct value a = list.items[from[left].integer];
                    struct value b = list.items[from[right].integer];
                    takes_right = descending ? value_less(work, a, b) : value_less(work, b, a);
                }
                work_step(work, 0);
                to[at] = from[takes_right ? right++ : left++];
            }
        }
        struct value *sorted = to;
        to = from;
        from = sorted;
    }
    return (struct value){.kind = VALUE_LIST, .items = from, .size = list.size};
}
