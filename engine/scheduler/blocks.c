#include "engine/scheduler/blocks.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/status.h"

kvf_status blocks_open(struct block_pool *pool, uint32_t block_count)
{
    *pool = (struct block_pool){
        .blocks = calloc(block_count, sizeof *pool->blocks),
        .buckets = calloc(block_count, sizeof *pool->buckets),
        .block_count = block_count,
        .free_count = block_count,
    };
    TRY(pool->blocks && pool->buckets ? KVF_OK : FAIL_NO_MEMORY());
    for (size_t i = 0; i < BLOCK_WORTHS; i++) {
        TAILQ_INIT(&pool->free_lists[i]);
    }
    for (uint32_t i = 0; i < block_count; i++) {
        TAILQ_INSERT_TAIL(&pool->free_lists[BLOCK_EMPTY], &pool->blocks[i], link);
    }
    return KVF_OK;
}

void blocks_close(struct block_pool *pool)
{
    free(pool->blocks);
    free(pool->buckets);
}

static struct block_bucket *bucket_of(const struct block_pool *pool, const kvf_digest *key)
{
    return &pool->buckets[short_key(key) % pool->block_count];
}

int32_t blocks_take(struct block_pool *pool)
{
    struct block *block = NULL;
    for (size_t i = 0; i < BLOCK_WORTHS && !block; i++) {
        block = TAILQ_FIRST(&pool->free_lists[i]);
    }
    ASSERT(block);
    if (block->has_key) {
        LIST_REMOVE(block, bucket_link);
        block->has_key = false;
    }
    int32_t index = (int32_t)(block - pool->blocks);
    blocks_share(pool, index);
    return index;
}

void blocks_publish(struct block_pool *pool, int32_t index, const kvf_digest *key)
{
    struct block *block = &pool->blocks[index];
    if (blocks_find(pool, key) == KVF_NO_BLOCK) {
        ASSERT(!block->has_key);
        block->key = *key;
        block->has_key = true;
        LIST_INSERT_HEAD(bucket_of(pool, key), block, bucket_link);
    }
}

int32_t blocks_find(const struct block_pool *pool, const kvf_digest *key)
{
    const struct block *block;
    LIST_FOREACH(block, bucket_of(pool, key), bucket_link) {
        if (digest_equal(&block->key, key)) {
            return (int32_t)(block - pool->blocks);
        }
    }
    return KVF_NO_BLOCK;
}

void blocks_share(struct block_pool *pool, int32_t index)
{
    struct block *block = &pool->blocks[index];
    if (block->user_count++ == 0) {
        TAILQ_REMOVE(&pool->free_lists[block->worth], block, link);
        pool->free_count--;
    }
}

void blocks_release(struct block_pool *pool, int32_t index, enum block_worth worth)
{
    struct block *block = &pool->blocks[index];
    ASSERT(block->user_count > 0);
    if (--block->user_count > 0) {
        return;
    }
    block->worth = (uint8_t)(block->has_key ? worth : BLOCK_EMPTY);
    if (block->has_key) {
        TAILQ_INSERT_TAIL(&pool->free_lists[worth], block, link);
    } else {
        TAILQ_INSERT_HEAD(&pool->free_lists[BLOCK_EMPTY], block, link);
    }
    pool->free_count++;
}
