// The model's tokens: each spelling has one id, and each id at most one spelling.
#ifndef KVFERRY_ENGINE_TOKENIZER_VOCABULARY_H
#define KVFERRY_ENGINE_TOKENIZER_VOCABULARY_H

#include "engine/tokenizer/description.h"

struct vocabulary {
    uint32_t count;
    uint32_t size;          // one more than the highest id
    struct span *spellings; // by id, into `text`; NULL for an id that is not used
    char *text;
    uint32_t *slots; // ids by the hash of their spelling, with linear probing
    size_t slot_mask;
};

// Fills a zeroed structure. Free it whatever is returned.
kvf_status vocabulary_read(struct vocabulary *vocabulary, const struct description *description);
void vocabulary_free(struct vocabulary *vocabulary);

// Or NO_TOKEN.
uint32_t vocabulary_find(const struct vocabulary *vocabulary, struct span spelling);

// The slots for a hash table of `count` entries: a power of two that leaves it half empty.
size_t slots_for(size_t count);

#endif
