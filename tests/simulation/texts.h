// The prompts of a world, and their KV.
//
// Every entry is a function of its place and of a *stamp*, which it begins with and which names
// the store that brought it. So a load shows not only that it is right, but also how old it is.
#ifndef KVFERRY_TESTS_SIMULATION_TEXTS_H
#define KVFERRY_TESTS_SIMULATION_TEXTS_H

#include "kvferry.h"

enum {
    MODELS = 2, // one with full attention, and one whose last layer slides
    TENANTS = 2,
    LAYERS = 2,
    HEADS = 2,
    CHUNK_TOKENS = 16,
    MAX_TOKENS = 8 * CHUNK_TOKENS,
    ENTRY_WORDS = 16,
};

struct text {
    uint32_t model;
    uint32_t tenant;
    bool is_salted;
    uint32_t topic; // texts of one topic are prefixes of each other; all share their first chunk
    uint32_t length;
};

struct entry {
    uint64_t words[ENTRY_WORDS];
};

struct place {
    uint32_t layer;
    uint32_t head;
    uint32_t token;
};

struct text text_draw(void);

// Of a topic that no other has, and with a first chunk of its own.
struct text text_draw_fresh(void);
const char *text_tenant(const struct text *text);
const char *text_salt(const struct text *text);

struct text_name {
    char text[64];
};

struct text_name text_name(const struct text *text);

// These two give NULL for lack of memory.
kvf_namespace *namespace_of_model(uint32_t model);
kvf_prompt *text_prompt(const struct text *text, kvf_namespace *space);

struct entry text_entry(const struct text *text, struct place place, uint32_t stamp);

static inline uint32_t entry_stamp(const struct entry *entry)
{
    return (uint32_t)entry->words[0];
}

#endif
