// Paged sequences and batches of them, on the device of model_rig.h.
#ifndef KVFERRY_TESTS_SUPPORT_MODEL_BATCH_H
#define KVFERRY_TESTS_SUPPORT_MODEL_BATCH_H

#include "tests/support/model_rig.h"

// Pages full of NaN, and for each sequence a table of shuffled blocks.
struct paging {
    struct attention_shape shape;
    struct values pages;
    const uint32_t *first_blocks; // for each sequence
    const int32_t *blocks;
    const int32_t *device_blocks;
    uint32_t block_count;
};

struct paging make_paging(struct attention_shape shape, const uint32_t *token_counts,
                          uint32_t sequence_count);

// Counts the entries as they lie in the pages.
size_t entry_number(const struct paging *paging, uint32_t sequence, uint32_t position,
                    uint32_t kv_head);

// The last `row_count` of a sequence's first `token_count` tokens. {0, 1, 0} is padding.
struct chunk {
    uint32_t sequence;
    uint32_t row_count;
    uint32_t token_count;
};

struct test_batch {
    struct batch host;
    struct batch device;
    uint32_t table_size; // of `blocks`
};

// The first token of the first block that one of the chunk's rows sees.
uint32_t first_kept_token(const struct attention_shape *shape, struct chunk chunk);

// A token is a function of its sequence and position. With a window, the tables have garbage
// for the blocks behind it, or in every other chunk nothing at all.
struct test_batch make_batch(const struct paging *paging, const struct chunk *chunks,
                             uint32_t chunk_count);

#endif
