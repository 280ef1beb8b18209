// Which chunks are written. One that is declined is offered again when it is next loaded.
#include "base/clock.h"
#include "kvstore/core/residency.h"

#define HOUR_NS (3600.0 * NS_PER_SECOND)

static double most_allowance(const struct disk_tier *disk)
{
    return disk->allowed_bytes_per_ns * HOUR_NS;
}

void disk_limit_writes(struct disk_tier *disk, uint64_t daily_bytes)
{
    disk->allowed_bytes_per_ns = (double)daily_bytes / (24 * HOUR_NS);
    disk->allowance_bytes = most_allowance(disk);
    disk->allowance_ns = clock_now_ns();
}

// An hour's writes can be saved up. The second half of them is for chunks that have come back.
static bool is_allowed(struct disk_tier *disk, const struct chunk *chunk, uint64_t now_ns)
{
    if (disk->allowed_bytes_per_ns == 0) {
        return true;
    }
    double earned_bytes = disk->allowed_bytes_per_ns * (double)(now_ns - disk->allowance_ns);
    disk->allowance_bytes = MIN(disk->allowance_bytes + earned_bytes, most_allowance(disk));
    disk->allowance_ns = now_ns;
    return disk->allowance_bytes >
           (kind_is_reused(chunk->usage.kind) ? 0 : most_allowance(disk) / 2);
}

// RAM serves a chunk while it is young, so the disk goes by what it will be worth after that.
static bool is_worth_room(struct store *store, const struct chunk *chunk)
{
    const struct chunk *victim = residency_victim(store, TIER_DISK);
    if (!victim || victim->superseded || victim->is_copy || victim->party != chunk->party) {
        return true;
    }
    uint64_t stay = MIN(store->policies[TIER_RAM].count, store->policies[TIER_DISK].count / 2);
    struct usage later =
        usage_at(chunk->usage,
                 MIN((uint64_t)chunk->usage.time, store->reuse.now - MIN(stay, store->reuse.now)));
    // With a margin, since to decline a chunk is to decline all that follow it.
    return 2 * reuse_worth(&store->reuse, later) >= reuse_worth(&store->reuse, victim->usage);
}

bool disk_admits(struct store *store, const struct chunk *chunk, bool is_full, uint64_t now_ns)
{
    if (chunk->awaits_disk || chunk->in_tier[TIER_DISK] || chunk->children_in[TIER_DISK] > 0) {
        return true;
    }
    const struct chunk *parent = index_chunk(&store->index, chunk->parent);
    bool is_orphan =
        parent && parent->space && parent->was_declined && chunk->space->full_groups != 0;
    return !is_orphan && is_allowed(&store->disk, chunk, now_ns) &&
           (!is_full || is_worth_room(store, chunk));
}
