// What the store does for a sequence that is longer than the pool: it holds its chunks, and says
// how many it has room for.
#include <jansson.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/tiers/state.h"

#define RETRY_NS (100 * NS_PER_MS)
#define ROOM_FRESH_NS (5 * NS_PER_SECOND)

enum {
    STAT_TIMEOUT_MS = 1000,
    SPARED_SHARE = 8,     // of a tier, for other transfers
    SHARD_PADDING = 4096, // at most, with its directory
};

static void replace_hold(struct tiers *tiers, uint64_t id)
{
    uint64_t last_id = atomic_exchange(&tiers->hold_id, id);
    if (last_id != 0) {
        kvf_unhold(tiers->own.client, last_id);
    }
}

// Without a hold it only runs the risk of a recompute. A store that has restarted has lost it, so
// each transfer makes a new one, and ends the last only if that has worked.
void long_hold(struct tiers *tiers, const struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    kvf_hold_params hold = KVF_INIT(
        kvf_hold_params, .id = ++tiers->hold_count,
        .end_token = (uint32_t)round_down(sequence->token_count, sequence->shape->chunk_tokens));
    if (kvf_hold(tiers->own.client, transfer->entry->prompt, &hold) == KVF_OK) {
        replace_hold(tiers, hold.id);
    }
}

void long_end_hold(struct tiers *tiers, const struct tiers_entry *entry)
{
    if (tiers->holder == entry) {
        tiers->holder = NULL;
        replace_hold(tiers, 0);
    }
}

// The scheduler offers it again at once, so a failure is not told any sooner than this.
bool long_save_may_end(const struct transfer *transfer)
{
    return transfer->joint.outcome.status == KVF_OK ||
           clock_now_ns() > transfer->started_ns + RETRY_NS;
}

void long_note_save(struct tiers *tiers, const struct transfer *transfer,
                    struct scheduler *scheduler)
{
    uint64_t *since_ns = &transfer->entry->failing_since_ns;
    kvf_status status = transfer->joint.outcome.status;
    if (status == KVF_OK || *since_ns == 0) {
        *since_ns = status == KVF_OK ? 0 : clock_now_ns();
    } else if (transfer->sequence == scheduler->long_sequence &&
               clock_now_ns() > *since_ns + tiers->own.timeout_ms * NS_PER_MS) {
        LOG_ERROR("a request of %u tokens has failed: it is longer than the KV pool, and for "
                  "--store-timeout-ms the store has taken none of it (%s)",
                  transfer->sequence->token_count, kvf_status_name(status));
        scheduler_abort(scheduler, transfer->sequence, FINISH_LOST);
    }
}

double long_usable_share(const struct model *model)
{
    const struct cache_shape *shape = &model->cache.shape;
    uint32_t group_count = shape_has_windows(shape) + shape_has_full_tables(shape);
    double chunk_bytes = (double)cache_token_bytes(model) * shape->chunk_tokens;
    double padding_bytes = (double)group_count * model->config->kv_head_count * SHARD_PADDING;
    return (1 - 1.0 / SPARED_SHARE) * chunk_bytes / (chunk_bytes + padding_bytes);
}

// A store that is slow to answer is taken to be as large as it was.
static void ask_for_room(struct tiers *tiers)
{
    char *text = NULL;
    if (kvf_client_stat(tiers->own.client, STAT_TIMEOUT_MS, &text) != KVF_OK) {
        return;
    }
    json_t *stat = json_loads(text, 0, NULL);
    json_int_t ram = 0;
    json_int_t disk = 0;
    json_unpack(stat, "{s{sIsI}}", "capacity_bytes", "ram", &ram, "disk", &disk);
    json_decref(stat);
    free(text);
    tiers->room.ram_bytes = (uint64_t)((double)ram * tiers->room.usable_share);
    tiers->room.size_bytes = (uint64_t)((double)MAX(ram, disk) * tiers->room.usable_share);
}

uint64_t tiers_find_room(struct tiers *tiers, uint64_t prompt_bytes)
{
    struct store_room *room = &tiers->room;
    if (!kvf_client_connected(tiers->own.client)) {
        return 0;
    }
    uint64_t due_ns = room->due_ns;
    if (room->size_bytes == 0 ||
        (clock_now_ns() > due_ns &&
         atomic_compare_exchange_strong(&room->due_ns, &due_ns, UINT64_MAX))) {
        ask_for_room(tiers);
        room->due_ns = clock_now_ns() + ROOM_FRESH_NS;
    }
    uint64_t size_bytes = room->size_bytes;
    if (prompt_bytes > room->ram_bytes && prompt_bytes <= size_bytes &&
        !atomic_exchange(&room->has_warned, true)) {
        LOG_WARNING(
            "a request has %s of KV, more than the store's RAM holds, so each of its layers "
            "reads the disk anew: raise --ram",
            format_size(prompt_bytes).text);
    }
    return size_bytes;
}
