// The device's KV blocks: who uses them, and which prefixes the unused ones still hold.
#ifndef KVFERRY_ENGINE_SCHEDULER_BLOCKS_H
#define KVFERRY_ENGINE_SCHEDULER_BLOCKS_H

#include <sys/queue.h>

#include "kvferry.h"

// What a free block is worth. The first kind is taken first, and within a kind the oldest.
enum block_worth {
    BLOCK_EMPTY,
    BLOCK_PASSED, // by a window, so that only a prompt which branches off there can use it
    BLOCK_RECENT,
    BLOCK_WORTHS,
};

struct block {
    TAILQ_ENTRY(block) link; // among the free ones, while it has no user
    LIST_ENTRY(block) bucket_link;
    kvf_digest key; // of its tokens and all before them
    uint32_t user_count;
    uint8_t worth;
    bool has_key;
};

LIST_HEAD(block_bucket, block);
TAILQ_HEAD(block_list, block);

struct block_pool {
    struct block *blocks;
    struct block_bucket *buckets; // one for each block
    struct block_list free_lists[BLOCK_WORTHS];
    uint32_t block_count;
    uint32_t free_count;
};

kvf_status blocks_open(struct block_pool *pool, uint32_t block_count);
void blocks_close(struct block_pool *pool);

// A block to write to, which forgets its key. There must be a free one.
int32_t blocks_take(struct block_pool *pool);

// Lets others find a full block, which nobody may write to after that. The first of a key stays.
void blocks_publish(struct block_pool *pool, int32_t block, const kvf_digest *key);

// The block with this key, or KVF_NO_BLOCK.
int32_t blocks_find(const struct block_pool *pool, const kvf_digest *key);
void blocks_share(struct block_pool *pool, int32_t block);

// `worth` counts if it has a key.
void blocks_release(struct block_pool *pool, int32_t block, enum block_worth worth);

#endif
