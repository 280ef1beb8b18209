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

static kvf_status allocate(struct vocabulary *vocabulary, const struct listed_token *tokens,
                           size_t count)
{
    size_t text_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (tokens[i].id >= ID_LIMIT) {
            return FAIL(KVF_CORRUPT, "the id of \"%.*s\" must be below %d",
                        SPAN_SHOWN(tokens[i].spelling), ID_LIMIT);
        }
        vocabulary->size = MAX(vocabulary->size, tokens[i].id + 1);
        text_bytes += tokens[i].spelling.size;
    }
    vocabulary->count = (uint32_t)count;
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

kvf_status vocabulary_read(struct vocabulary *vocabulary, const struct description *description)
{
    const struct listed_token *tokens = description->tokens.data;
    size_t count = BUFFER_COUNT(description->tokens, struct listed_token);
    TRY(allocate(vocabulary, tokens, count));
    char *next = vocabulary->text;
    for (size_t i = 0; i < count; i++) {
        struct span spelling = tokens[i].spelling;
        uint32_t *slot = slot_of(vocabulary, spelling);
        if (*slot != NO_TOKEN) {
            return FAIL(KVF_CORRUPT, "\"%.*s\" is in the vocabulary twice", SPAN_SHOWN(spelling));
        }
        if (vocabulary->spellings[tokens[i].id].text) {
            return FAIL(KVF_CORRUPT, "two tokens have the id %u", tokens[i].id);
        }
        *slot = tokens[i].id;
        vocabulary->spellings[*slot] = (struct span){next, spelling.size};
        next = mempcpy(next, spelling.text, spelling.size);
    }
    return KVF_OK;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->spellings);
    free(vocabulary->text);
    free(vocabulary->slots);
}
