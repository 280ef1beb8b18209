// Carries out a purge: makes its rule, kills what that selects, and answers once it is durable.
#include <inttypes.h>

#include "base/log.h"
#include "kvstore/core/residency.h"
#include "kvstore/peers/cluster.h"

static uint64_t kill_selected(struct store *store, const struct purge_rules *rules)
{
    uint64_t count = 0;
    for (uint32_t id = 1; id < store->index.chunks.next_unused; id++) {
        struct chunk *chunk = index_chunk(&store->index, id);
        if (chunk->space &&
            purge_rules_latest(rules, &chunk->space->shape.id, &chunk->origin) != 0) {
            count += residency_kill(store, chunk, 0);
        }
    }
    return count;
}

kvf_status purge_apply(struct store *store, const struct purge_rule *rules, size_t rule_count,
                       uint64_t *chunk_count)
{
    struct purge_rules fresh = {0};
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < rule_count && status == KVF_OK; i++) {
        status = purge_rules_add(&fresh, &rules[i]);
        status = status == KVF_OK ? purge_rules_add(&store->purges, &rules[i]) : status;
        if (status == KVF_OK) {
            disk_record_purge(&store->disk, purge_rules_find(&store->purges, &rules[i].target));
        }
    }
    *chunk_count = 0;
    if (fresh.generation > 0) {
        pool_board(&store->pool)->generation = store->purges.generation;
        *chunk_count = kill_selected(store, &fresh);
        store->counters.purged_chunks += *chunk_count;
        LOG_INFO("purged %" PRIu64 " chunks", *chunk_count);
    }
    buffer_free(&fresh.sorted);
    return status;
}

bool handle_purge(struct store *store, struct session *session, struct message *message)
{
    const struct purge_request *request = MESSAGE_TAKE(message, struct purge_request, 1);
    if (!request) {
        return false;
    }
    bool is_shared = store->cluster && !request->is_local;
    uint64_t generation = purge_next_generation(&store->purges);
    struct purge_rule rule = {request->target, generation, is_shared ? generation : 0};
    uint64_t count = 0;
    kvf_status status = purge_apply(store, &rule, 1, &count);
    if (status != KVF_OK) {
        session_refuse(session, MESSAGE_PURGE, message->frame.id, status);
    } else if (is_shared) {
        cluster_purge(store, session, message->frame.id, &rule, count);
    } else {
        barrier_start(store, session, message->frame, count);
    }
    return true;
}
