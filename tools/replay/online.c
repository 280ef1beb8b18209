#include <stdlib.h>

#include <xxhash.h>

#include "base/status.h"
#include "kvstore/eviction/policy.h"
#include "tools/replay/caches.h"

struct block {
    struct usage usage;
    uint32_t parent;
    uint32_t child_count;
    bool is_held;
};

struct cache {
    struct reuse reuse;
    struct policy policy;
    struct block *blocks; // the first is the parent of every prompt's start
    uint64_t capacity;
};

static void update(struct cache *cache, uint32_t id)
{
    const struct block *block = &cache->blocks[id];
    enum eviction_rank rank = block->child_count > 0 ? RANK_KEPT : RANK_LEAF;
    policy_update(&cache->policy, id,
                  (struct candidacy){block->usage, block->is_held ? rank : RANK_ABSENT, 0});
}

static void count_child(struct cache *cache, uint32_t parent, int change)
{
    cache->blocks[parent].child_count += (uint32_t)change;
    update(cache, parent);
}

static bool evict(struct cache *cache)
{
    uint32_t victim = policy_victim(&cache->policy, ALL_PARTIES, 0);
    if (victim != 0) {
        cache->blocks[victim].is_held = false;
        update(cache, victim);
        count_child(cache, cache->blocks[victim].parent, -1);
    }
    return victim != 0;
}

// Returns how many blocks hit. A prompt that is longer than the cache keeps its start.
static uint32_t serve(struct cache *cache, struct trace_request request)
{
    uint32_t hit_count = 0;
    uint32_t parent = 0;
    for (const uint32_t *id = request.blocks; id < request.blocks + request.count; parent = *id++) {
        struct block *block = &cache->blocks[*id];
        hit_count += block->is_held;
        if (!block->is_held) {
            count_child(cache, parent, 1);
            if (cache->policy.count == cache->capacity && !evict(cache)) {
                count_child(cache, parent, -1);
                break;
            }
        }
        struct noted_use use = reuse_note(&cache->reuse, XXH3_64bits(id, sizeof *id),
                                          cache->blocks[parent].usage, cache->policy.count);
        policy_score(&cache->policy, block->is_held, use.depth);
        block->is_held = true;
        block->parent = parent;
        block->usage = use.usage;
        update(cache, *id);
    }
    return hit_count;
}

static kvf_status run(struct cache *cache, const struct trace *trace, bool learns,
                      uint64_t *hit_count)
{
    cache->blocks = calloc((size_t)trace->block_count + 1, sizeof *cache->blocks);
    TRY(cache->blocks ? KVF_OK : FAIL_NO_MEMORY());
    TRY(reuse_open(&cache->reuse, learns));
    TRY(policy_open(&cache->policy, &cache->reuse, trace->block_count + 1, 1));
    *hit_count = 0;
    for (size_t i = 0; i < trace_request_count(trace); i++) {
        struct trace_request request = trace_request(trace, i);
        *hit_count += request.count > 0 ? serve(cache, request) : 0;
    }
    return KVF_OK;
}

kvf_status replay_online(const struct trace *trace, uint64_t capacity, bool learns,
                         uint64_t *hit_count)
{
    struct cache *cache = calloc(1, sizeof *cache);
    TRY(cache ? KVF_OK : FAIL_NO_MEMORY());
    cache->capacity = capacity;
    kvf_status status = run(cache, trace, learns, hit_count);
    policy_close(&cache->policy);
    reuse_close(&cache->reuse);
    free(cache->blocks);
    free(cache);
    return status;
}
