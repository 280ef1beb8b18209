// Asks a spare node to fetch the chunks that we would evict next.
//
// Once the last tier is nearly full, as much is offered as has been stored. What a spare has taken
// is a copy here, and goes first, so eviction has a margin and never waits for the network.
#include <stdlib.h>

#include "base/clock.h"
#include "kvstore/peers/state.h"

#define MOST_OFFERED_BYTES (32 * MIB)
#define PAUSE_AFTER_REFUSAL_NS NS_PER_SECOND

enum {
    MARGIN_DIVISOR = 8,
    MAX_OFFERS = 4,
    MAX_OFFERED_CHUNKS = MAX_RUNS / MAX_GROUPS,
};

struct offer {
    uint64_t page_count;
    uint32_t chunk_count;
    kvf_digest keys[MAX_OFFERED_CHUNKS]; // the leaf first
};

static void on_answered(struct store *store, const struct call *call, struct message *reply)
{
    struct offer *offer = call->owner;
    struct cluster *cluster = store->cluster;
    bool is_taken = reply && reply->frame.status == KVF_OK;
    for (uint32_t i = 0; i < offer->chunk_count && is_taken; i++) {
        struct chunk *chunk = index_find(&store->index, &offer->keys[i]);
        chunk->is_copy = chunk->space != NULL;
        store->counters.peer_offered_chunks++;
    }
    if (!is_taken) {
        cluster->offered_up_to_pages -= offer->page_count;
        cluster->offer_again_ns = clock_now_ns() + PAUSE_AFTER_REFUSAL_NS;
    }
    holds_forget(store, offer);
    cluster->offer_count--;
    free(offer);
}

// A leaf, and those of its ancestors that nothing else needs.
static void gather(const struct store *store, const struct chunk *leaf, uint64_t most_pages,
                   struct offer *offer)
{
    const struct chunk *chunk = leaf;
    do {
        offer->keys[offer->chunk_count++] = chunk->key;
        FOR_EACH_SHARD(shard, &store->index, chunk) {
            offer->page_count += shard->page_count;
        }
        chunk = index_chunk(&store->index, chunk->parent);
    } while (chunk && chunk->space && chunk->covered && !chunk->is_copy && chunk->holds == 0 &&
             chunk->child_count == 1 && chunk->usage.time <= leaf->usage.time &&
             offer->chunk_count < MAX_OFFERED_CHUNKS && offer->page_count < most_pages);
}

static void describe(const struct store *store, const struct offer *offer, struct buffer *body)
{
    struct fetch_request request = {0, (uint32_t)(patience_ns(store->cluster) / NS_PER_MS), -1,
                                    true};
    BUFFER_PUSH(body, request);
    for (uint32_t i = offer->chunk_count; i-- > 0;) {
        index_list_runs(index_find(&store->index, &offer->keys[i]), UINT32_MAX, body);
    }
    if (!body->failed) {
        request.run_count = (uint32_t)((body->size - sizeof request) / sizeof(struct shard_run));
        memcpy(body->data, &request, sizeof request);
    }
}

static bool make_offer(struct store *store, enum tier tier, uint64_t most_pages)
{
    struct cluster *cluster = store->cluster;
    const struct chunk *leaf =
        index_chunk(&store->index, policy_victim(&store->policies[tier], ALL_PARTIES, RANK_LEAF));
    struct peer *spare = leaf ? peer_for_anchor(cluster, leaf->anchor, true) : NULL;
    struct offer *offer = spare ? calloc(1, sizeof *offer) : NULL;
    if (!offer) {
        return false;
    }
    gather(store, leaf, most_pages, offer);
    struct buffer body = {0};
    describe(store, offer, &body);
    bool is_made = hold_start(store, offer, 0, offer->keys, offer->chunk_count) == KVF_OK &&
                   peer_call(store, spare, MESSAGE_OFFER, &body,
                             (struct call){.on_reply = on_answered, .owner = offer});
    buffer_free(&body);
    if (!is_made) {
        holds_forget(store, offer);
        free(offer);
        return false;
    }
    cluster->offered_up_to_pages += offer->page_count;
    cluster->offer_count++;
    return true;
}

void offers_advance(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    if (cluster->offered_up_to_pages >= store->original_pages || now_ns < cluster->offer_again_ns) {
        return;
    }
    enum tier tier = disk_has_live_drive(&store->disk) ? TIER_DISK : TIER_RAM;
    struct occupancy occupancy = store_occupancy(store);
    uint64_t margin_bytes = occupancy.capacity_bytes[tier] / MARGIN_DIVISOR;
    uint64_t free_bytes = occupancy.capacity_bytes[tier] -
                          MIN(occupancy.capacity_bytes[tier], occupancy.used_bytes[tier]);
    uint64_t most_owed_pages = (margin_bytes - MIN(margin_bytes, free_bytes)) / PAGE_BYTES;
    if (store->original_pages - cluster->offered_up_to_pages > most_owed_pages) {
        cluster->offered_up_to_pages = store->original_pages - most_owed_pages;
    }
    uint64_t most_pages = MIN(MOST_OFFERED_BYTES, margin_bytes / MAX_OFFERS) / PAGE_BYTES;
    while (store->engine_count > 0 && cluster->offered_up_to_pages < store->original_pages &&
           cluster->offer_count < MAX_OFFERS && peer_for_anchor(cluster, 0, true) &&
           make_offer(store, tier, most_pages)) {
    }
}
