// Carries out a purge: makes its rule, kills what that selects, and answers once it is durable.
#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "kvstore/core/residency.h"

static uint64_t kill_selected(struct store *store, uint64_t generation)
{
    uint64_t count = 0;
    for (uint32_t id = 1; id < store->index.chunks.next_unused; id++) {
        struct chunk *chunk = index_chunk(&store->index, id);
        if (chunk->space && purge_rules_latest(&store->purges, &chunk->space->shape.id,
                                               &chunk->origin) == generation) {
            count += residency_kill(store, chunk, 0);
        }
    }
    return count;
}

bool handle_purge(struct store *store, struct session *session, struct message *message)
{
    const kvf_digest *target = MESSAGE_TAKE(message, kvf_digest, 1);
    if (!target) {
        return false;
    }
    // The time of day keeps generations rising even when the drives that knew the last are absent.
    uint64_t now_us = clock_wall_us();
    struct purge_rule rule = {*target, MAX(store->purges.generation + 1, now_us)};
    kvf_status status = purge_rules_add(&store->purges, &rule);
    if (status != KVF_OK) {
        session_refuse(session, MESSAGE_PURGE, message->frame.id, status);
        return true;
    }
    disk_record_purge(&store->disk, &rule);
    pool_board(&store->pool)->generation = rule.generation;
    uint64_t count = kill_selected(store, rule.generation);
    store->counters.purged_chunks += count;
    LOG_INFO("purged %" PRIu64 " chunks", count);
    barrier_start(store, session, message->frame, count);
    return true;
}
