// The way in: a reserve gives a client room for the shards that the store lacks, and a publish
// makes them visible, all at once.
#include "base/clock.h"
#include "base/digest.h"
#include "base/status.h"
#include "base/text.h"
#include "kernels/kv/shard.h"
#include "kvstore/core/residency.h"

static bool is_sound(const struct reserve_request *request, const struct reserve_run *item)
{
    return shape_holds(&request->shape, &item->run) && item->shard_bytes > 0 &&
           item->shard_bytes % PAGE_BYTES == 0 && item->shard_bytes <= UINT32_MAX &&
           !digest_equal(&item->run.key, &item->parent);
}

bool handle_reserve(struct store *store, struct session *session, struct message *message)
{
    struct message whole = *message;
    const struct reserve_request *request = MESSAGE_TAKE(message, struct reserve_request, 1);
    if (!request || request->common.run_count == 0 || !shape_is_valid(&request->shape)) {
        return false;
    }
    uint32_t run_count = request->common.run_count;
    const struct reserve_run *items = MESSAGE_TAKE(message, struct reserve_run, run_count);
    bool sound =
        items && message->rest_bytes <= MAX_DESCRIPTION_BYTES && message_take_text(message);
    for (uint32_t i = 0; sound && i < run_count; i++) {
        sound = is_sound(request, &items[i]);
    }
    return sound && ticket_start(store, session, &whole);
}

static kvf_status check_not_purged(const struct store *store, const struct reserve_request *request)
{
    if (request->generation <
        purge_rules_latest(&store->purges, &request->shape.id, &request->origin)) {
        return FAIL(KVF_PURGED, "a purge came after this store began");
    }
    return KVF_OK;
}

// Eviction cannot help such a chunk, so nothing is evicted for it.
static kvf_status check_fits(const struct pool *pool, const struct reserve_request *request,
                             const struct reserve_run *items)
{
    uint64_t total_bytes = 0;
    bool fits_a_slab = true;
    for (uint32_t i = 0; i < request->common.run_count; i++) {
        total_bytes += items[i].shard_bytes * items[i].run.head_count;
        fits_a_slab &= items[i].shard_bytes < pool->slab_bytes;
    }
    if (!fits_a_slab) {
        return FAIL(KVF_UNSUPPORTED, "a shard must be under %s",
                    format_size(pool->slab_bytes).text);
    }
    if (total_bytes >= pool->size_bytes) {
        return FAIL(KVF_BUSY, "a chunk of %s does not fit in a RAM tier of %s: raise --ram",
                    format_size(total_bytes).text, format_size(pool->size_bytes).text);
    }
    return KVF_OK;
}

// A step that got room before the one with its parent would evict the end of its own prefix.
static kvf_status check_parent(const struct store *store, const struct ticket *ticket,
                               const kvf_digest *parent_key)
{
    const struct reserve_request *request = ticket->body.data;
    const struct ticket *earlier = ticket_find(ticket->session, request->after_id);
    if (earlier && earlier != ticket && earlier->state == TICKET_WAITING) {
        return KVF_PENDING;
    }
    const struct chunk *parent = index_find(&store->index, parent_key);
    return parent && parent->space
               ? KVF_OK
               : FAIL(KVF_BUSY, "there was no room to keep the chunks before these");
}

static kvf_status make_index_room(struct store *store, const struct shard_run *run)
{
    while (!index_has_room(&store->index, 1, run->head_count)) {
        if (!residency_evict(store, TIER_DISK) && !residency_evict(store, TIER_RAM)) {
            return KVF_PENDING;
        }
    }
    return KVF_OK;
}

// A shard that another client is bringing is not copied twice, but neither is it taken on trust:
// that client may give up. So a reserve waits to see, for as long as its patience lasts.
static kvf_status check_other_writers(const struct index *index, const struct shard_run *run)
{
    const struct chunk *chunk = index_find(index, &run->key);
    for (uint32_t head = run->first_head;
         chunk && chunk->pins > 0 && head < (uint32_t)run->first_head + run->head_count; head++) {
        if (!index_has_head(index, chunk, run, head, SHARD_READABLE) &&
            index_has_head(index, chunk, run, head, SHARD_READABLE | SHARD_FILLING)) {
            return KVF_PENDING;
        }
    }
    return KVF_OK;
}

static kvf_status reserve_head(struct store *store, struct ticket *ticket, struct chunk *chunk,
                               const struct reserve_run *item, uint16_t head)
{
    const struct fetch_request *request = ticket->body.data;
    uint64_t offset = 0;
    if (!index_has_head(&store->index, chunk, &item->run, head, SHARD_READABLE)) {
        struct shard new_shard = {
            .page_count = (uint32_t)(item->shard_bytes / PAGE_BYTES),
            .head = head,
            .first_layer = item->run.first_layer,
            .layer_count = item->run.layer_count,
            .group = (uint8_t)item->run.group,
            .flags = SHARD_DEAD, // until it has room
        };
        struct shard *shard = index_add_shard(&store->index, chunk, new_shard);
        if (!ticket_claim(ticket, (struct claim){chunk, shard, false})) {
            return FAIL_NO_MEMORY();
        }
        if (!residency_take_ram(store, chunk, shard, request->numa_node)) {
            return KVF_PENDING;
        }
        shard->flags = SHARD_FILLING;
        offset = shard_offset(shard, TIER_RAM);
    }
    BUFFER_PUSH(&ticket->reply, offset);
    return ticket->reply.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status reserve_run(struct store *store, struct ticket *ticket, struct space *space,
                              const struct reserve_run *item)
{
    const struct reserve_request *request = ticket->body.data;
    TRY(make_index_room(store, &item->run));
    struct chunk *chunk = index_add(&store->index, &item->run.key);
    if (!ticket_pin(store, ticket, chunk)) {
        residency_refresh(store, chunk);
        return FAIL_NO_MEMORY();
    }
    if (!chunk->space) {
        index_attach(&store->index, chunk, space, &item->parent, item->run.token_count);
        residency_adopt(store, chunk, request->origin);
        chunk->anchor = item->run.anchor;
        chunk->is_copy = true;
    }
    chunk->is_copy &= ticket->session->kind == SESSION_COPIER;
    if (chunk->space != space || chunk->token_count != item->run.token_count) {
        return FAIL(KVF_INVALID, "the store has this key under another identity");
    }
    // A chunk must not take its own parent's room.
    struct chunk *parent = index_chunk(&store->index, chunk->parent);
    ASSERT(parent != NULL);
    residency_pin(store, parent);
    kvf_status status = KVF_OK;
    for (uint16_t i = 0; i < item->run.head_count && status == KVF_OK; i++) {
        status = reserve_head(store, ticket, chunk, item, (uint16_t)(item->run.first_head + i));
    }
    residency_use(store, chunk, false);
    residency_refresh(store, chunk);
    residency_unpin(store, parent);
    return status;
}

kvf_status reserve_check(const struct store *store, const struct ticket *ticket)
{
    const struct reserve_request *request = ticket->body.data;
    const struct reserve_run *items = (const struct reserve_run *)(request + 1);
    TRY(check_not_purged(store, request));
    TRY(check_fits(&store->pool, request, items));
    TRY(request->after_id != 0 ? check_parent(store, ticket, &items->parent) : KVF_OK);
    for (uint32_t i = 0; i < request->common.run_count && ticket->patient_until_ns != 0; i++) {
        TRY(check_other_writers(&store->index, &items[i].run));
    }
    return KVF_OK;
}

kvf_status reserve_admit(struct store *store, struct ticket *ticket)
{
    const struct reserve_request *request = ticket->body.data;
    const struct reserve_run *items = (const struct reserve_run *)(request + 1);
    const char *description = (const char *)(items + request->common.run_count);
    struct space *space = catalog_add(&store->catalog, &request->shape, description);
    if (!space) {
        return FAIL_NO_MEMORY();
    }
    store->has_unused_spaces |= space->chunk_count == 0;
    if (memcmp(&space->shape, &request->shape, sizeof space->shape) != 0) {
        return FAIL(KVF_INVALID, "the store knows this namespace with other layers");
    }
    for (uint32_t i = 0; i < request->common.run_count; i++) {
        TRY(reserve_run(store, ticket, space, &items[i]));
    }
    return KVF_OK;
}

static void publish(struct store *store, struct ticket *ticket, const kvf_digest *superseded_key)
{
    const struct claim *claims = ticket->claims.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        struct shard *shard = claims[i].shard;
        struct shard_run run = {.group = shard->group,
                                .first_layer = shard->first_layer,
                                .layer_count = shard->layer_count};
        bool is_first =
            !index_has_head(&store->index, claims[i].chunk, &run, shard->head, SHARD_READABLE);
        shard->flags ^=
            is_first ? SHARD_FILLING | SHARD_IN_RAM : 0; // the others die with the ticket
        store->counters.compression_saved_bytes +=
            shard_saved_bytes(store->pool.memory + shard_offset(shard, TIER_RAM),
                              shard_size_bytes(shard), shard->layer_count);
    }
    const struct fetch_request *request = ticket->body.data;
    struct chunk **chunks = ticket->chunks.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->chunks, struct chunk *); i++) {
        // The first rank to bring a chunk counts. What the store fetches counts when it is loaded.
        if (ticket->session->kind == SESSION_CLIENT && chunks[i]->usage.kind == KIND_UNKNOWN) {
            residency_use(store, chunks[i], true);
        }
        disk_enqueue(store, chunks[i], request->waits_for_disk);
    }
    struct chunk *tail = index_find(&store->index, superseded_key);
    if (tail && tail->space) {
        tail->superseded = true;
        residency_refresh(store, tail);
    }
    store->counters.written_bytes[TIER_RAM] += ticket->claimed_pages * PAGE_BYTES;
    store->original_pages += ticket->session->kind == SESSION_COPIER ? 0 : ticket->claimed_pages;
    histogram_add(&store->counters.durations[TIMED_STORE], clock_now_ns() - ticket->started_ns);
}

bool handle_publish(struct store *store, struct session *session, struct message *message)
{
    const kvf_digest *superseded_key = MESSAGE_TAKE(message, kvf_digest, 1);
    struct ticket *ticket = ticket_find(session, message->frame.id);
    if (!superseded_key || !ticket || ticket->type != MESSAGE_RESERVE ||
        ticket->state < TICKET_GRANTED) {
        return false;
    }
    kvf_status status = ticket->state == TICKET_OVERDUE
                            ? FAIL(KVF_TIMEOUT, "the deadline passed in the store")
                            : check_not_purged(store, ticket->body.data);
    if (status == KVF_OK) {
        publish(store, ticket, superseded_key);
        session_reply(session, MESSAGE_PUBLISH, ticket->id, NULL, 0);
    } else {
        store->counters.dropped_stores[status == KVF_PURGED ? DROP_PURGED : DROP_TIMEOUT]++;
        session_refuse(session, MESSAGE_PUBLISH, ticket->id, status);
    }
    ticket_end(store, ticket);
    return true;
}
