// Dicts, which keep their order.
#include <xxhash.h>

#include "engine/template/jinja/value.h"

enum {
    FIRST_SLOT_COUNT = 8
};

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
