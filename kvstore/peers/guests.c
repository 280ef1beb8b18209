// Answers the nodes that ask us. To the core each is a client that can only fetch.
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/log.h"
#include "kernels/kv/shard.h"
#include "kvstore/core/residency.h"
#include "kvstore/peers/state.h"

#define STATUS_GAP_NS NS_PER_SECOND

struct guest *guest_on_link(const struct cluster *cluster, link_id link)
{
    struct guest *guest = LIST_FIRST(&cluster->guests);
    while (guest && guest->link_id != link) {
        guest = LIST_NEXT(guest, link);
    }
    return guest;
}

// Peers only read, so the memory that a guest was granted is free at once.
void guest_end(struct store *store, struct guest *guest)
{
    if (guest->has_hints) {
        hint_table_forget(&store->cluster->directory, guest->node_id);
    }
    store_end_session(store, &guest->session);
    LIST_REMOVE(guest, link);
    free(guest);
}

void guest_begin(struct store *store, const struct transport_event *event)
{
    struct cluster *cluster = store->cluster;
    if (event->node_id == cluster->node_id) {
        return; // our own side of this link is about to drop it
    }
    struct guest *guest = calloc(1, sizeof *guest);
    if (!guest) {
        transport_drop(cluster->transport, event->link);
        return;
    }
    *guest = (struct guest){
        .session = {.kind = SESSION_GUEST, .has_pool = true},
        .link_id = event->link,
        .node_id = event->node_id,
    };
    snprintf(guest->address, sizeof guest->address, "%s", event->address);
    LIST_INSERT_HEAD(&cluster->guests, guest, link);
    wire_put(&guest->session.output, MESSAGE_STATUS, 0, &cluster->status, sizeof cluster->status);
    peers_notice(cluster, guest);
}

// A node tells of its chunks over one link at a time, and of all of them anew over the next.
static bool take_hints(struct store *store, struct guest *guest, struct message *message)
{
    struct cluster *cluster = store->cluster;
    for (struct guest *other = LIST_FIRST(&cluster->guests), *next; other && !guest->has_hints;
         other = next) {
        next = LIST_NEXT(other, link);
        if (other->node_id == guest->node_id && other->has_hints) {
            transport_drop(cluster->transport, other->link_id);
            guest_end(store, other);
        }
    }
    guest->has_hints = true;
    for (const struct hint *hint; (hint = MESSAGE_TAKE(message, struct hint, 1));) {
        if (hint->tail_tokens >= KVF_MAX_CHUNK_TOKENS) {
            return false;
        }
        hint_table_put(&cluster->directory, guest->node_id, hint);
    }
    return message->rest_bytes == 0;
}

static bool locate(struct store *store, struct guest *guest, struct message *message)
{
    const struct locate_request *request = MESSAGE_TAKE(message, struct locate_request, 1);
    const uint64_t *keys = request ? MESSAGE_TAKE(message, uint64_t, request->key_count) : NULL;
    if (!keys || request->key_count > MAX_LOCATE_KEYS) {
        return false;
    }
    struct buffer *output = &guest->session.output;
    size_t start = wire_begin(output, MESSAGE_LOCATE, message->frame.id, KVF_OK);
    hint_table_locate(&store->cluster->directory, guest->node_id, request, keys, output);
    wire_end(output, start);
    return true;
}

// A chunk that a peer has just fetched is in RAM.
static bool check_suspect(struct store *store, struct message *message)
{
    const kvf_digest *key = MESSAGE_TAKE(message, kvf_digest, 1);
    struct chunk *chunk = key ? index_find(&store->index, key) : NULL;
    if (!chunk) {
        return key != NULL;
    }
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        struct shard_identity identity = {*key,
                                          shard->group,
                                          shard->head,
                                          shard->first_layer,
                                          shard->layer_count,
                                          chunk->token_count};
        if ((shard->flags & (SHARD_IN_RAM | SHARD_DEAD)) == SHARD_IN_RAM &&
            shard_verify(store->pool.memory + shard_offset(shard, TIER_RAM),
                         shard_size_bytes(shard), &identity) == KVF_CORRUPT) {
            LOG_WARNING("chunk %.16s failed its checksum at a peer and here, and was dropped",
                        digest_to_hex(key).text);
            store->counters.checksum_failures++;
            store->tickets.reads_finished = true;
            residency_kill(store, chunk, SHARD_FILLING);
            break;
        }
    }
    return true;
}

bool guest_handle(struct store *store, struct guest *guest, struct message *message)
{
    switch (message->frame.type) {
    case MESSAGE_FETCH:
        return handle_fetch(store, &guest->session, message);
    case MESSAGE_RELEASE:
        return message->rest_bytes == 0 && handle_release(store, &guest->session, message);
    case MESSAGE_PURGE:
        return purges_take(store, guest, message);
    case MESSAGE_HINTS:
        return take_hints(store, guest, message);
    case MESSAGE_LOCATE:
        return locate(store, guest, message);
    case MESSAGE_OFFER:
        return pull_take_offer(store, guest, message);
    case MESSAGE_CLAIM:
        return handle_claim(store, &guest->session, message);
    case MESSAGE_UNLEASE:
        return handle_unlease(store, message);
    case MESSAGE_SUSPECT:
        return check_suspect(store, message);
    default:
        return false;
    }
}

// The runs of a fetch are of one prompt, so the first chunk speaks for all.
void cluster_grant(struct store *store, struct ticket *ticket)
{
    ticket->deadline_ns = MAX(ticket->deadline_ns, clock_now_ns() + 2 * store->cluster->stall_ns);
    struct chunk *const *chunks = ticket->chunks.data;
    size_t run_count = BUFFER_COUNT(ticket->chunks, struct chunk *);
    const struct space *space = chunks[0]->space;
    struct peer_grant grant = {space->shape, chunks[0]->origin,
                               (uint32_t)BUFFER_COUNT(ticket->reply, struct fetched_piece),
                               ms_until(ticket->deadline_ns)};
    struct buffer *output = &ticket->session->output;
    size_t start = wire_begin(output, MESSAGE_FETCH, ticket->id, KVF_OK);
    BUFFER_PUSH(output, grant);
    for (size_t i = 0; i < run_count; i++) {
        const struct chunk *parent = index_chunk(&store->index, chunks[i]->parent);
        ASSERT(parent != NULL);
        BUFFER_PUSH(output, parent->key);
    }
    buffer_append(output, ticket->reply.data, ticket->reply.size);
    buffer_append(output, space->description, strlen(space->description) + 1);
    wire_end(output, start);
}

// Figures are told once a second at most; whether we are spare, at once.
static uint64_t tell_status(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    struct occupancy occupancy = store_occupancy(store);
    struct peer_status status = {.chunk_count = occupancy.chunks,
                                 .is_spare = store->engine_count == 0};
    memcpy(status.used_bytes, occupancy.used_bytes, sizeof status.used_bytes);
    memcpy(status.capacity_bytes, occupancy.capacity_bytes, sizeof status.capacity_bytes);
    if (memcmp(&status, &cluster->status, sizeof status) == 0) {
        return NO_DEADLINE;
    }
    if (status.is_spare == cluster->status.is_spare &&
        now_ns < cluster->status_ns + STATUS_GAP_NS) {
        return cluster->status_ns + STATUS_GAP_NS;
    }
    cluster->status = status;
    cluster->status_ns = now_ns;
    struct guest *guest;
    LIST_FOREACH(guest, &cluster->guests, link) {
        wire_put(&guest->session.output, MESSAGE_STATUS, 0, &status, sizeof status);
    }
    return NO_DEADLINE;
}

uint64_t guests_advance(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    uint64_t next_ns = tell_status(store, now_ns);
    struct guest *guest;
    LIST_FOREACH(guest, &cluster->guests, link) {
        if (guest->session.output.failed) {
            transport_drop(cluster->transport, guest->link_id);
        } else {
            send_frames(cluster->transport, guest->link_id, &guest->session.output);
        }
    }
    return next_ns;
}
