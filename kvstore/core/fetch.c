// The way out: a fetch pins shards in RAM, reading them from disk first if need be. Readers that
// come while a shard is on its way wait for that same read.
#include "base/clock.h"
#include "base/status.h"
#include "kvstore/core/residency.h"

bool handle_fetch(struct store *store, struct session *session, struct message *message)
{
    struct message whole = *message;
    const struct fetch_request *request = MESSAGE_TAKE(message, struct fetch_request, 1);
    return request && request->run_count > 0 && request->run_count <= MAX_RUNS &&
           MESSAGE_TAKE(message, struct shard_run, request->run_count) &&
           ticket_start(store, session, &whole);
}

static kvf_status claim_head(struct store *store, struct ticket *ticket, struct chunk *chunk,
                             const struct shard_run *run, struct fetched_piece piece)
{
    uint32_t end_layer = (uint32_t)run->first_layer + run->layer_count;
    for (uint32_t layer = run->first_layer; layer < end_layer; layer += piece.layer_count) {
        struct shard *shard =
            index_find_shard(&store->index, chunk, run->group, piece.head, layer, SHARD_READABLE);
        if (!shard) {
            return FAIL(KVF_MISS, "a head or a layer of the chunk is not in the store");
        }
        piece.shard_bytes = shard->page_count * PAGE_BYTES;
        piece.shard_first_layer = shard->first_layer;
        piece.shard_layer_count = shard->layer_count;
        piece.first_layer = (uint16_t)layer;
        piece.layer_count =
            (uint16_t)(MIN(end_layer, (uint32_t)shard->first_layer + shard->layer_count) - layer);
        BUFFER_PUSH(&ticket->reply, piece);
        struct claim claim = {chunk, shard, !(shard->flags & SHARD_IN_RAM)};
        if (ticket->reply.failed || !ticket_claim(ticket, claim)) {
            return FAIL_NO_MEMORY();
        }
    }
    return KVF_OK;
}

static kvf_status claim_run(struct store *store, struct ticket *ticket, const struct shard_run *run,
                            uint16_t run_index)
{
    struct chunk *chunk = index_find(&store->index, &run->key);
    if (!chunk || !chunk->space || !shape_holds(&chunk->space->shape, run)) {
        return FAIL(KVF_MISS, "the chunk is not in the store");
    }
    if (!ticket_pin(store, ticket, chunk)) {
        return FAIL_NO_MEMORY();
    }
    for (uint16_t i = 0; i < run->head_count; i++) {
        struct fetched_piece piece = {.run = run_index, .head = (uint16_t)(run->first_head + i)};
        TRY(claim_head(store, ticket, chunk, run, piece));
    }
    return KVF_OK;
}

// Gives RAM to the claims that have none, and lists them in `reads`.
static kvf_status take_room(struct store *store, struct ticket *ticket, struct buffer *reads)
{
    const struct fetch_request *request = ticket->body.data;
    if (ticket->claimed_pages * PAGE_BYTES >= store->pool.size_bytes) {
        return FAIL(KVF_BUSY, "the chunk does not fit in the RAM tier: raise --ram");
    }
    struct claim *claims = ticket->claims.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        if (claims[i].shard->flags & SHARD_HAS_RAM) {
            continue;
        }
        BUFFER_PUSH(reads, claims[i]);
        if (reads->failed) {
            return FAIL_NO_MEMORY();
        }
        if (!residency_take_ram(store, claims[i].chunk, claims[i].shard, request->numa_node)) {
            return KVF_PENDING;
        }
        claims[i].shard->flags |= SHARD_READING;
    }
    return KVF_OK;
}

static kvf_status start_reads(struct store *store, struct ticket *ticket)
{
    struct buffer list = {0};
    kvf_status status = take_room(store, ticket, &list);
    const struct claim *reads = list.data;
    size_t count = BUFFER_COUNT(list, struct claim);
    size_t started = status == KVF_OK ? disk_start_reads(store, reads, count) : 0;
    for (size_t i = started; i < count; i++) {
        residency_free(store, reads[i].chunk, reads[i].shard, TIER_RAM);
    }
    buffer_free(&list);
    return status == KVF_OK && started < count ? FAIL_NO_MEMORY() : status;
}

kvf_status fetch_admit(struct store *store, struct ticket *ticket)
{
    const struct fetch_request *request = ticket->body.data;
    const struct shard_run *runs = (const struct shard_run *)(request + 1);
    for (uint32_t i = 0; i < request->run_count; i++) {
        TRY(claim_run(store, ticket, &runs[i], (uint16_t)i));
    }
    TRY(start_reads(store, ticket));

    struct fetched_piece *pieces = ticket->reply.data;
    const struct claim *claims = ticket->claims.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        pieces[i].offset = shard_offset(claims[i].shard, TIER_RAM);
    }
    struct chunk **chunks = ticket->chunks.data;
    for (uint32_t i = 0; i < request->run_count; i++) {
        residency_use(store, chunks[i], runs[i].counted_tokens > 0);
        disk_enqueue(store, chunks[i], false); // in case the disk has evicted it or missed it
        residency_refresh(store, chunks[i]);
    }
    return KVF_OK;
}

kvf_status fetch_progress(const struct ticket *ticket)
{
    const struct claim *claims = ticket->claims.data;
    uint32_t flags = 0;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        flags |= claims[i].shard->flags;
    }
    if (flags & SHARD_DEAD) {
        return FAIL(KVF_MISS, "the chunk was lost while it was being read from disk");
    }
    return flags & SHARD_READING ? KVF_PENDING : KVF_OK;
}

void fetch_count_hits(struct store *store, const struct ticket *ticket)
{
    const struct fetch_request *request = ticket->body.data;
    const struct shard_run *runs = (const struct shard_run *)(request + 1);
    const struct fetched_piece *pieces = ticket->reply.data;
    const struct claim *claims = ticket->claims.data;
    struct counters *counters = &store->counters;
    uint32_t slowest = TIER_RAM;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        uint32_t run = pieces[i].run;
        uint32_t tier = claims[i].from_disk ? TIER_DISK : TIER_RAM;
        tier = ticket->pulled_runs[run / 8] >> run % 8 & 1 ? SOURCE_PEER : tier;
        uint32_t tokens = ticket->session->kind == SESSION_CLIENT ? runs[run].counted_tokens : 0;
        if (tokens > 0 && (i == 0 || pieces[i - 1].run != pieces[i].run)) {
            counters->hits[tier]++;
            counters->hit_tokens[tier] += tokens;
        }
        uint64_t bytes =
            (uint64_t)pieces[i].shard_bytes * pieces[i].layer_count / pieces[i].shard_layer_count;
        if (ticket->session->kind != SESSION_PREFETCHER) {
            counters->read_bytes[TIER_RAM] += bytes;
        } else if (tier != TIER_RAM) {
            counters->prefetched_bytes += bytes;
        }
        slowest = MAX(slowest, tier);
    }
    histogram_add(&counters->durations[TIMED_FETCH_RAM + slowest],
                  clock_now_ns() - ticket->started_ns);
}
