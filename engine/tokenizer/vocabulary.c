#include "engine/tokenizer/vocabulary.h"

#include <stdlib.h>

#include <xxhash.h>

#include "base/status.h"
#include "engine/tokenizer/fields.h"

enum {
    ID_LIMIT = 1 << 22 // tables go by id, so a damaged one must not size them
};

size_t slots_for(size_t count)
{
    size_t slots = 1;
    while (slots < 2 * count) {
        slots *= 2;
    }
    return slots;
}

// The slot that holds a spelling, or else the free one where it belongs.
static uint32_t *slot_of(const struct vocabulary *vocabulary, struct span spelling)
{
    for (size_t i = XXH3_64bits(spelling.text, spelling.size);; i++) {
        uint32_t *slot = &vocabulary->slots[i & vocabulary->slot_mask];
        if (*slot == NO_TOKEN) {
            return slot;
        }
        struct span held = vocabulary->spellings[*slot];
        if (held.size == spelling.size && memcmp(held.text, spelling.text, held.size) == 0) {
            return slot;
        }
    }
}

uint32_t vocabulary_find(const struct vocabulary *vocabulary, struct span spelling)
{
    return *slot_of(vocabulary, spelling);
}

static kvf_status allocate(struct vocabulary *vocabulary, json_t *object)
{
    size_t text_bytes = 0;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        struct span spelling = span_of_string(json_object_iter_key(at));
        const json_t *value = json_object_iter_value(at);
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id >= ID_LIMIT) {
            return FAIL(KVF_CORRUPT, "the id of \"%.*s\" must be a whole number from 0 to %d",
                        SPAN_SHOWN(spelling), ID_LIMIT - 1);
        }
        vocabulary->size = MAX(vocabulary->size, (uint32_t)id + 1);
        vocabulary->count++;
        text_bytes += spelling.size;
    }
    if (vocabulary->size == 0) {
        return FAIL(KVF_CORRUPT, "\"vocab\" must be an object that holds tokens");
    }
    size_t slot_count = slots_for(vocabulary->count);
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = malloc(slot_count * sizeof *vocabulary->slots);
    vocabulary->spellings = calloc(vocabulary->size, sizeof *vocabulary->spellings);
    vocabulary->text = malloc(text_bytes + 1);
    if (!vocabulary->slots || !vocabulary->spellings || !vocabulary->text) {
        return FAIL_NO_MEMORY();
    }
    memset(vocabulary->slots, 0xff, slot_count * sizeof *vocabulary->slots); // NO_TOKEN
    return KVF_OK;
}

kvf_status vocabulary_read(struct vocabulary *vocabulary, json_t *object)
{
    TRY(allocate(vocabulary, object));
    char *next = vocabulary->text;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        struct span spelling = span_of_string(json_object_iter_key(at));
        uint32_t id = (uint32_t)json_integer_value(json_object_iter_value(at));
        if (vocabulary->spellings[id].text) {
            return FAIL(KVF_CORRUPT, "two tokens have the id %u", id);
        }
        vocabulary->spellings[id] = (struct span){next, spelling.size};
        next = mempcpy(next, spelling.text, spelling.size);
        *slot_of(vocabulary, spelling) = id;
    }
    return KVF_OK;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->spellings);
    free(vocabulary->text);
    free(vocabulary->slots);
}
