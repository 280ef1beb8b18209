// Lookups, stores and loads as an engine's ranks make them, each held against the model.
#ifndef KVFERRY_TESTS_SIMULATION_TRANSFERS_H
#define KVFERRY_TESTS_SIMULATION_TRANSFERS_H

#include "tests/simulation/texts.h"

enum {
    BLOCK_TOKENS = 8,
    BLOCKS = MAX_TOKENS / BLOCK_TOKENS,
    AMPLE_TIMEOUT_MS = 5000,
};

// What one thread of an engine works with.
struct caller {
    kvf_client *client;
    uint32_t machine;
    kvf_namespace *const *spaces; // of each model
    struct text text;
    kvf_prompt *prompt;
    int32_t blocks[BLOCKS];
    struct entry pages[LAYERS][BLOCKS][BLOCK_TOKENS][HEADS]; // poison between transfers
};

struct transfer {
    uint32_t first_token;
    uint32_t end_token;
    uint32_t stored_tokens;
    uint32_t timeout_ms;
    uint32_t flags;
    bool is_cancelled; // at some moment
    bool lacks_a_rank; // if there are two
    uint32_t stamp;    // a store sets it
};

// real_free frees it.
struct caller *caller_new(kvf_client *client, uint32_t machine, kvf_namespace *const *spaces);

// Makes that the text of the calls below; NULL is none. False for lack of memory.
bool caller_take_text(struct caller *caller, const struct text *text);

kvf_match caller_look_up(struct caller *caller, uint32_t timeout_ms, uint32_t flags);

// The work is shared among one or two ranks, by head or by layer. KVF_OK if it is for all.
kvf_status caller_store(struct caller *caller, struct transfer *transfer);
kvf_status caller_load(struct caller *caller, const struct transfer *transfer);

// For when nothing stands in the way: all of the text must be stored, or found and loaded.
void caller_require_store(struct caller *caller, const char *why);
void caller_require_hit(struct caller *caller, uint32_t lookup_flags, const char *why);

#endif
