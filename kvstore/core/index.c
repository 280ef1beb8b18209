#include "kvstore/core/index.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/status.h"

enum {
    FIRST_BUCKET_COUNT = 1024,
    MAX_CHUNKS = 1 << 25,
    MAX_SHARDS = 1 << 28,
    SPARE_RECORDS = 1 << 20, // for keys that are held before they are stored
};

static uint32_t *bucket_of(const struct index *index, const kvf_digest *key)
{
    return &index->buckets[short_key(key) & (index->bucket_count - 1)];
}

static void put_in_bucket(struct index *index, uint32_t id)
{
    struct chunk *chunk = index_chunk(index, id);
    uint32_t *bucket = bucket_of(index, &chunk->key);
    chunk->next_in_bucket = *bucket;
    *bucket = id;
}

void index_expect(struct index *index, uint64_t chunk_count)
{
    uint32_t count = MAX(index->bucket_count, FIRST_BUCKET_COUNT);
    while (count < MIN(chunk_count, MAX_CHUNKS)) {
        count *= 2;
    }
    uint32_t *buckets = count > index->bucket_count ? calloc(count, sizeof *buckets) : NULL;
    if (!buckets) {
        return;
    }
    uint32_t *old_buckets = index->buckets;
    uint32_t old_count = index->bucket_count;
    index->buckets = buckets;
    index->bucket_count = count;
    for (uint32_t bucket = 0; bucket < old_count; bucket++) {
        for (uint32_t id = old_buckets[bucket], next; id != 0; id = next) {
            next = index_chunk(index, id)->next_in_bucket;
            put_in_bucket(index, id);
        }
    }
    free(old_buckets);
}

kvf_status index_open(struct index *index, uint64_t page_count)
{
    *index = (struct index){0};
    uint32_t max_chunks = (uint32_t)MIN(2 * page_count + SPARE_RECORDS, MAX_CHUNKS);
    uint32_t max_shards = (uint32_t)MIN(page_count + SPARE_RECORDS, MAX_SHARDS);
    TRY(arena_open(&index->chunks, sizeof(struct chunk), max_chunks));
    TRY(arena_open(&index->tails, sizeof(struct tail), max_chunks));
    TRY(arena_open(&index->shards, sizeof(struct shard), max_shards));
    index_expect(index, 0);
    return index->buckets ? KVF_OK : FAIL_NO_MEMORY();
}

void index_close(struct index *index)
{
    arena_close(&index->chunks);
    arena_close(&index->tails);
    arena_close(&index->shards);
    free(index->buckets);
}

bool index_has_room(const struct index *index, uint64_t chunk_count, uint64_t shard_count)
{
    return index->chunks.count + 2 * chunk_count <= index->chunks.capacity &&
           index->shards.count + shard_count <= index->shards.capacity;
}

void index_list_runs(const struct chunk *chunk, uint32_t groups, struct buffer *runs)
{
    for (uint32_t group = 0; group < MAX_GROUPS; group++) {
        if ((groups & chunk->covered) >> group & 1) {
            const struct group_shape *shape = &chunk->space->shape.groups[group];
            struct shard_run run = {.key = chunk->key,
                                    .group = (uint16_t)group,
                                    .head_count = shape->head_count,
                                    .layer_count = shape->layer_count,
                                    .token_count = chunk->token_count,
                                    .anchor = chunk->anchor};
            BUFFER_PUSH(runs, run);
        }
    }
}

uint64_t index_used_bytes(const struct index *index)
{
    return arena_used_bytes(&index->chunks) + arena_used_bytes(&index->shards) +
           arena_used_bytes(&index->tails) + index->bucket_count * sizeof *index->buckets;
}

struct chunk *index_find(const struct index *index, const kvf_digest *key)
{
    struct chunk *chunk = index_chunk(index, *bucket_of(index, key));
    while (chunk && !digest_equal(&chunk->key, key)) {
        chunk = index_chunk(index, chunk->next_in_bucket);
    }
    return chunk;
}

struct chunk *index_add(struct index *index, const kvf_digest *key)
{
    struct chunk *chunk = index_find(index, key);
    if (chunk) {
        return chunk;
    }
    if (index->chunks.count >= index->bucket_count) {
        index_expect(index, (uint64_t)index->chunks.count + 1);
    }
    uint32_t id = arena_take(&index->chunks);
    ASSERT(id != 0);
    chunk = index_chunk(index, id);
    chunk->key = *key;
    put_in_bucket(index, id);
    return chunk;
}

void index_collect(struct index *index, struct chunk *chunk)
{
    if (chunk->space || chunk->child_count > 0 || chunk->pins > 0 || chunk->holds > 0) {
        return;
    }
    uint32_t id = index_chunk_id(index, chunk);
    uint32_t *link = bucket_of(index, &chunk->key);
    while (*link != id) {
        link = &index_chunk(index, *link)->next_in_bucket;
    }
    *link = chunk->next_in_bucket;
    arena_give(&index->chunks, id);
}

// The link that leads to the tail of that length, or the empty one at the end of the list.
static uint32_t *find_tail(const struct index *index, struct chunk *parent, uint32_t token_count)
{
    uint32_t *link = &parent->first_tail;
    while (*link != 0 && index_tail(index, *link)->token_count != token_count) {
        link = &index_tail(index, *link)->next;
    }
    return link;
}

void index_attach(struct index *index, struct chunk *chunk, struct space *space,
                  const kvf_digest *parent_key, uint16_t token_count)
{
    ASSERT(!chunk->space);
    struct chunk *parent = index_add(index, parent_key);
    chunk->space = space;
    chunk->parent = index_chunk_id(index, parent);
    chunk->token_count = token_count;
    parent->child_count++;
    space->chunk_count++;
    if (token_count < space->shape.chunk_tokens) {
        uint32_t *link = find_tail(index, parent, token_count);
        *link = *link != 0 ? *link : arena_take(&index->tails);
        struct tail *tail = index_tail(index, *link);
        ASSERT(tail != NULL);
        tail->token_count = token_count;
        tail->chunk_count++;
    }
}

void index_detach(struct index *index, struct chunk *chunk)
{
    struct chunk *parent = index_chunk(index, chunk->parent);
    ASSERT(parent != NULL && chunk->first_shard == 0);
    if (chunk->token_count < chunk->space->shape.chunk_tokens) {
        uint32_t *link = find_tail(index, parent, chunk->token_count);
        uint32_t id = *link;
        ASSERT(id != 0);
        if (--index_tail(index, id)->chunk_count == 0) {
            *link = index_tail(index, id)->next;
            arena_give(&index->tails, id);
        }
    }
    chunk->space->chunk_count--;
    chunk->space = NULL;
    chunk->parent = 0;
    chunk->superseded = false;
    chunk->is_copy = false;
    parent->child_count--;
    index_collect(index, parent);
}

static uint64_t shard_order(const struct shard *shard)
{
    return (uint64_t)shard->group << 32 | (uint64_t)shard->head << 16 | shard->first_layer;
}

struct shard *index_add_shard(struct index *index, struct chunk *chunk, struct shard shard)
{
    uint32_t *link = &chunk->first_shard;
    while (*link != 0 && shard_order(index_shard(index, *link)) <= shard_order(&shard)) {
        link = &index_shard(index, *link)->next;
    }
    shard.next = *link;
    *link = arena_take(&index->shards);
    struct shard *added = index_shard(index, *link);
    ASSERT(added != NULL);
    *added = shard;
    return added;
}

static bool is_live_with(const struct shard *shard, uint32_t flags)
{
    return (shard->flags & flags) && !(shard->flags & SHARD_DEAD);
}

struct shard *index_find_shard(const struct index *index, const struct chunk *chunk, uint32_t group,
                               uint32_t head, uint32_t layer, uint32_t flags)
{
    FOR_EACH_SHARD(shard, index, chunk) {
        if (shard->head == head && shard->group == group && is_live_with(shard, flags) &&
            layer - shard->first_layer < shard->layer_count) {
            return shard;
        }
    }
    return NULL;
}

bool index_has_head(const struct index *index, const struct chunk *chunk,
                    const struct shard_run *run, uint32_t head, uint32_t flags)
{
    for (uint32_t layer = run->first_layer;
         layer < (uint32_t)run->first_layer + run->layer_count;) {
        const struct shard *shard = index_find_shard(index, chunk, run->group, head, layer, flags);
        if (!shard) {
            return false;
        }
        layer = (uint32_t)shard->first_layer + shard->layer_count;
    }
    return true;
}

uint16_t index_covered_groups(const struct index *index, const struct chunk *chunk, uint32_t flags)
{
    uint16_t covered = 0;
    uint32_t group = MAX_GROUPS;
    uint32_t head = 0; // with `layer`, the first place in the group not yet seen covered
    uint32_t layer = 0;
    FOR_EACH_SHARD(shard, index, chunk) {
        if (shard->group != group) {
            group = shard->group;
            head = 0;
            layer = 0;
        }
        if (!is_live_with(shard, flags) || shard->head != head || shard->first_layer > layer) {
            continue;
        }
        const struct group_shape *shape = &chunk->space->shape.groups[group];
        layer = MAX(layer, (uint32_t)shard->first_layer + shard->layer_count);
        if (layer == shape->layer_count) {
            layer = 0;
            head++;
            covered |= (uint16_t)((head == shape->head_count) << group);
        }
    }
    return covered;
}
