#include "kvstore/core/residency.h"

#include "base/digest.h"
#include "base/util.h"
#include "kvstore/peers/cluster.h"

static const uint8_t has_room_flags[TIERS] = {SHARD_HAS_RAM, SHARD_HAS_DISK};
static const uint8_t readable_flag[TIERS] = {SHARD_IN_RAM, SHARD_ON_DISK};

// Under full attention a chunk is of no use without its parent, so a parent outlives its children.
// It may leave RAM before them only if the disk has it, which lets a prefix larger than RAM stream.
static enum eviction_rank rank_in(const struct chunk *chunk, enum tier tier)
{
    enum tier other = tier == TIER_RAM ? TIER_DISK : TIER_RAM;
    bool backed_by_disk = tier == TIER_RAM && chunk->whole_in[TIER_DISK];
    bool unwritten = tier == TIER_RAM && chunk->awaits_disk;
    if (!chunk->in_tier[tier]) {
        return RANK_ABSENT;
    }
    if (chunk->pins > 0 || unwritten || (chunk->holds > 0 && !backed_by_disk)) {
        return RANK_KEPT;
    }
    // Its children are of use without it, and it must not crowd out what only this node has.
    if (chunk->is_copy) {
        return RANK_COPY;
    }
    bool is_queued = tier == TIER_RAM && chunk->queued_ns != 0;
    if (chunk->space->full_groups != 0) {
        if (chunk->children_in[tier] > 0) {
            return backed_by_disk ? RANK_LAST_RESORT : RANK_KEPT;
        }
        if (chunk->children_in[other] > 0 && !chunk->whole_in[other]) {
            return is_queued ? RANK_UNWRITTEN : RANK_LAST_RESORT;
        }
    }
    if (chunk->superseded) {
        return RANK_SUPERSEDED;
    }
    return is_queued ? RANK_UNWRITTEN : RANK_LEAF;
}

static void update_ranks(struct store *store, const struct chunk *chunk)
{
    uint32_t id = index_chunk_id(&store->index, chunk);
    for (enum tier tier = 0; tier < TIERS; tier++) {
        policy_update(&store->policies[tier], id,
                      (struct candidacy){chunk->usage, rank_in(chunk, tier), chunk->party});
    }
}

void residency_adopt(struct store *store, struct chunk *chunk, struct origin origin)
{
    chunk->origin = origin;
    chunk->party = quotas_party_of(&store->quotas, origin.tenant);
    chunk->usage = (struct usage){0};
}

void residency_use(struct store *store, struct chunk *chunk, bool counts)
{
    chunk->usage = usage_at(chunk->usage, store->reuse.now);
    chunk->superseded = false;
    if (!counts) {
        return;
    }
    const struct chunk *parent = index_chunk(&store->index, chunk->parent);
    struct noted_use use = reuse_note(&store->reuse, short_key(&chunk->key),
                                      parent && parent->space ? parent->usage : (struct usage){0},
                                      store->index.chunks.count);
    // One that has come since its last use, from a client or a peer, was not kept by any tier.
    bool was_kept = chunk->usage.kind != KIND_UNKNOWN;
    policy_score(&store->policies[TIER_RAM], was_kept && chunk->whole_in[TIER_RAM], use.depth);
    policy_score(&store->policies[TIER_DISK], was_kept, use.depth);
    chunk->usage = use.usage;
}

void residency_count(struct store *store, const struct chunk *chunk, const struct shard *shard,
                     enum tier tier)
{
    chunk->space->pages[tier] += shard->page_count;
    store->party_pages[tier][chunk->party] += shard->page_count;
}

void residency_free(struct store *store, struct chunk *chunk, struct shard *shard, enum tier tier)
{
    if (!(shard->flags & has_room_flags[tier])) {
        return;
    }
    if (tier == TIER_RAM) {
        extents_give(&store->pool.extents, shard->first_page[tier], shard->page_count);
    } else {
        disk_free_shard(&store->disk, shard);
    }
    chunk->space->pages[tier] -= shard->page_count;
    store->party_pages[tier][chunk->party] -= shard->page_count;
    shard->flags &= (uint8_t)~has_room_flags[tier];
    if (!(shard->flags & SHARD_READABLE)) {
        shard->flags |= SHARD_DEAD;
    }
}

static void remove_dead_shards(struct store *store, struct chunk *chunk)
{
    for (uint32_t *link = &chunk->first_shard; *link != 0;) {
        uint32_t id = *link;
        struct shard *shard = index_shard(&store->index, id);
        if (!(shard->flags & SHARD_DEAD)) {
            link = &shard->next;
            continue;
        }
        residency_free(store, chunk, shard, TIER_RAM);
        residency_free(store, chunk, shard, TIER_DISK);
        *link = shard->next;
        arena_give(&store->index.shards, id);
    }
}

static void summarise(struct store *store, struct chunk *chunk)
{
    uint32_t in_any = 0;
    uint32_t in_all = UINT32_MAX;
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if (!(shard->flags & SHARD_DEAD)) {
            in_any |= shard->flags;
            in_all &= shard->flags;
        }
    }
    struct chunk *parent = index_chunk(&store->index, chunk->parent);
    ASSERT(parent != NULL);
    bool moved = false;
    for (enum tier tier = 0; tier < TIERS; tier++) {
        bool in_tier = (in_any & has_room_flags[tier]) != 0;
        moved |= in_tier != chunk->in_tier[tier];
        parent->children_in[tier] += (uint32_t)in_tier - chunk->in_tier[tier];
        chunk->in_tier[tier] = in_tier;
        chunk->whole_in[tier] = in_tier && (in_all & readable_flag[tier]);
    }
    if (moved) {
        update_ranks(store, parent);
    }
    uint16_t was_covered = chunk->covered;
    uint16_t was_in_ram = chunk->covered_in_ram;
    chunk->covered = index_covered_groups(&store->index, chunk, SHARD_READABLE);
    chunk->covered_in_ram =
        in_any & SHARD_IN_RAM ? index_covered_groups(&store->index, chunk, SHARD_IN_RAM) : 0;
    watchers_note(&store->watchers, chunk, was_covered, was_in_ram);
    if (store->cluster && chunk->covered != was_covered) {
        cluster_advertise(store, chunk);
    }
}

void residency_refresh(struct store *store, struct chunk *chunk)
{
    if (chunk->space) {
        if (chunk->pins == 0) {
            remove_dead_shards(store, chunk);
        }
        summarise(store, chunk);
        if (!chunk->in_tier[TIER_RAM]) {
            disk_dequeue(&store->disk, chunk);
        }
        update_ranks(store, chunk);
        if (chunk->first_shard == 0 && chunk->pins == 0) {
            store->has_unused_spaces |= chunk->space->chunk_count == 1;
            index_detach(&store->index, chunk);
        }
    }
    index_collect(&store->index, chunk);
}

void residency_pin(struct store *store, struct chunk *chunk)
{
    if (chunk->pins++ == 0) {
        update_ranks(store, chunk);
    }
}

void residency_unpin(struct store *store, struct chunk *chunk)
{
    ASSERT(chunk->pins > 0);
    chunk->pins--;
    residency_refresh(store, chunk);
}

struct chunk *residency_victim(struct store *store, enum tier tier)
{
    struct policy *policy = &store->policies[tier];
    uint32_t id = 0;
    if (store->quotas.count > 0) {
        uint64_t tier_pages = store_occupancy(store).capacity_bytes[tier] / PAGE_BYTES;
        id = policy_victim(policy,
                           quotas_exceeded(&store->quotas, store->party_pages[tier], tier_pages),
                           RANK_SUPERSEDED);
    }
    id = id != 0 ? id : policy_victim(policy, ALL_PARTIES, RANK_SUPERSEDED);
    return index_chunk(&store->index, id);
}

bool residency_evict(struct store *store, enum tier tier)
{
    struct chunk *victim = residency_victim(store, tier);
    if (!victim) {
        return false;
    }
    store->counters.evictions[tier]++;
    store->counters.unwritten_chunks += tier == TIER_RAM && victim->queued_ns != 0;
    if (tier == TIER_DISK) {
        disk_unrecord(store, victim);
    }
    FOR_EACH_SHARD(shard, &store->index, victim) {
        residency_free(store, victim, shard, tier);
    }
    residency_refresh(store, victim);
    return true;
}

bool residency_take_ram(struct store *store, struct chunk *chunk, struct shard *shard,
                        int numa_node)
{
    ASSERT(chunk->pins > 0 && !(shard->flags & SHARD_HAS_RAM));
    while (!pool_take(&store->pool, shard->page_count, numa_node, &shard->first_page[TIER_RAM])) {
        if (!residency_evict(store, TIER_RAM)) {
            return false;
        }
    }
    residency_count(store, chunk, shard, TIER_RAM);
    return true;
}

bool residency_kill(struct store *store, struct chunk *chunk, uint32_t spared_flags)
{
    bool was_readable = false;
    disk_unrecord(store, chunk);
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if (!(shard->flags & (spared_flags | SHARD_DEAD))) {
            was_readable |= (shard->flags & SHARD_READABLE) != 0;
            shard->flags |= SHARD_DEAD;
        }
    }
    residency_refresh(store, chunk);
    return was_readable;
}
