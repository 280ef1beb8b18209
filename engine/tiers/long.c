// What the store does for a sequence that is longer than the pool: it holds its chunks, and says
// how many it has room for.
#include <jansson.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/tiers/state.h"

#define RETRY_NS (100 * NS_PER_MS)
#define ROOM_FRESH_NS NS_PER_SECOND

enum {
    HOLD_ID = 1, // one long sequence is active at a time
    STAT_TIMEOUT_MS = 1000,
    SPARED_SHARE = 8, // of a tier, for the shards' padding and for other transfers
};

// Without the hold it only runs the risk of a recompute. A store that has restarted has lost it, so
// it is made anew with every transfer.
void long_hold(const struct tiers *tiers, const struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    uint32_t end = (uint32_t)round_down(sequence->token_count, sequence->shape->chunk_tokens);
    kvf_hold(tiers->own.client, transfer->entry->prompt,
             &KVF_INIT(kvf_hold_params, .id = HOLD_ID, .end_token = end));
}

void long_forget(struct tiers *tiers, const struct tiers_entry *entry)
{
    if (tiers->holder == entry) {
        tiers->holder = NULL;
        kvf_unhold(tiers->own.client, HOLD_ID);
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

static struct store_room ask_for_room(kvf_client *client)
{
    char *text = NULL;
    json_int_t ram = 0;
    json_int_t disk = 0;
    if (kvf_client_stat(client, STAT_TIMEOUT_MS, &text) == KVF_OK) {
        json_t *stat = json_loads(text, 0, NULL);
        json_unpack(stat, "{s{sIsI}}", "capacity_bytes", "ram", &ram, "disk", &disk);
        json_decref(stat);
        free(text);
    }
    json_int_t larger = MAX(ram, disk);
    return (struct store_room){larger - larger / SPARED_SHARE, ram - ram / SPARED_SHARE,
                               clock_now_ns()};
}

uint64_t tiers_find_room(struct tiers *tiers, uint64_t prompt_bytes)
{
    struct store_room *room = &tiers->room;
    pthread_mutex_lock(&tiers->room_lock);
    if (room->size_bytes == 0 || clock_now_ns() > room->found_ns + ROOM_FRESH_NS) {
        *room = ask_for_room(tiers->own.client);
    }
    uint64_t size_bytes = room->size_bytes;
    if (prompt_bytes > room->ram_bytes && prompt_bytes <= size_bytes &&
        log_is_due(&tiers->room_complained_ns)) {
        LOG_WARNING(
            "a request has %s of KV, more than the store's RAM holds, so each of its layers "
            "reads the disk anew: raise --ram",
            format_size(prompt_bytes).text);
    }
    pthread_mutex_unlock(&tiers->room_lock);
    return size_bytes;
}
