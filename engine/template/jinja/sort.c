// A merge sort. qsort is not stable, and a comparison that fails could not jump out of it.
#include "engine/template/jinja/value.h"

// Equal keys need no order of their own: they may all be undefined.
static bool comes_before(struct work *work, struct value a, struct value b)
{
    return !value_equal(work, a, b) && value_less(work, a, b);
}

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
                    takes_right = descending ? comes_before(work, a, b) : comes_before(work, b, a);
                }
                to[at] = from[takes_right ? right++ : left++];
            }
        }
        struct value *sorted = to;
        to = from;
        from = sorted;
    }
    return (struct value){.kind = VALUE_LIST, .items = from, .size = list.size};
}
