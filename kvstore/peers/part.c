// Moves shards from a peer's pool into ours: a fetch there, a reserve here, a read, a publish.
//
// To our core a part is a client that stores. So of two parts with the same shards one waits for
// the other and reads nothing, and a purge voids a part as it would any store. Nothing is verified
// here: the reader checks each cell where it lands.
#include <stdlib.h>

#include "base/clock.h"
#include "kvstore/peers/state.h"

enum {
    RESERVE_ID = 1,
    // A chunk that is fetched this often within living memory stays, as if it were computed here.
    POPULAR_PULLS = 3,
    PULL_COUNT_MASK = 3,
};

enum part_state {
    PART_ASKING,
    PART_RESERVING,
    PART_READING,
};

struct part {
    struct session session; // first, so that a session leads back to its part
    LIST_ENTRY(part) link;
    struct cluster *cluster;
    struct pull *pull;
    enum part_state state;
    link_id link_id;
    uint64_t node_id;
    uint64_t fetch_id; // at the peer, and the tag of its read
    uint64_t asked_ns;
    uint64_t lease_end_ns; // counted from when we asked, so no later than the holder's
    struct reserve_request request;
    struct buffer runs;
    struct buffer pieces; // struct transport_piece, one for each shard
};

static void part_end(struct store *store, struct part *part, bool succeeded)
{
    struct peer *peer = peer_on_link(store->cluster, part->link_id);
    if (peer && part->state != PART_ASKING) {
        wire_put(&peer->output, MESSAGE_RELEASE, part->fetch_id, NULL, 0);
    }
    store->cluster->has_work = true;
    store_end_session(store, &part->session);
    LIST_REMOVE(part, link);
    buffer_free(&part->runs);
    buffer_free(&part->pieces);
    pull_part_ended(store, part->pull, part->node_id, succeeded);
    free(part);
}

// ---- The peer's grant ----

// A head joins the run before it if their shards are alike.
static void add_shard(struct buffer *items, const struct reserve_run *shard)
{
    struct reserve_run *last =
        items->size > 0 ? (struct reserve_run *)((char *)items->data + items->size) - 1 : NULL;
    struct reserve_run next = last ? *last : (struct reserve_run){0};
    next.run.first_head += next.run.head_count;
    next.run.head_count = 1;
    if (last && memcmp(&next, shard, sizeof next) == 0) {
        last->run.head_count++;
    } else {
        buffer_append(items, shard, sizeof *shard);
    }
}

static bool list_shards(struct part *part, const kvf_digest *parents,
                        const struct fetched_piece *pieces, size_t count, struct buffer *items)
{
    for (const struct fetched_piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->run >= BUFFER_COUNT(part->runs, struct shard_run)) {
            return false;
        }
        struct reserve_run shard = {((const struct shard_run *)part->runs.data)[piece->run],
                                    parents[piece->run], piece->shard_bytes};
        shard.run.first_head = piece->head;
        shard.run.head_count = 1;
        shard.run.first_layer = piece->shard_first_layer;
        shard.run.layer_count = piece->shard_layer_count;
        add_shard(items, &shard);
        struct transport_piece read = {0, piece->offset, piece->shard_bytes};
        BUFFER_PUSH(&part->pieces, read);
    }
    return !items->failed && !part->pieces.failed;
}

static bool reserve(struct store *store, struct part *part, struct message *reply)
{
    size_t run_count = BUFFER_COUNT(part->runs, struct shard_run);
    const struct peer_grant *grant = MESSAGE_TAKE(reply, struct peer_grant, 1);
    const kvf_digest *parents = grant ? MESSAGE_TAKE(reply, kvf_digest, run_count) : NULL;
    const struct fetched_piece *pieces =
        parents ? MESSAGE_TAKE(reply, struct fetched_piece, grant->piece_count) : NULL;
    struct buffer items = {0};
    struct buffer body = {0};
    bool is_sound = pieces && list_shards(part, parents, pieces, grant->piece_count, &items);
    if (is_sound) {
        part->request.common.run_count = (uint32_t)BUFFER_COUNT(items, struct reserve_run);
        part->lease_end_ns = part->asked_ns + grant->lease_ms * NS_PER_MS;
        part->request.shape = grant->shape;
        part->request.origin = grant->origin;
        BUFFER_PUSH(&body, part->request);
        buffer_append(&body, items.data, items.size);
        buffer_append(&body, reply->rest, reply->rest_bytes);
        struct message message = {
            {.type = MESSAGE_RESERVE, .id = RESERVE_ID}, body.data, body.size};
        is_sound = !body.failed && handle_reserve(store, &part->session, &message);
    }
    buffer_free(&items);
    buffer_free(&body);
    return is_sound;
}

static void on_granted(struct store *store, const struct call *call, struct message *reply)
{
    struct part *part = call->owner;
    if (!reply || reply->frame.status != KVF_OK) {
        part_end(store, part, false);
        return;
    }
    part->state = PART_RESERVING;
    if (!reserve(store, part, reply)) {
        store->counters.protocol_errors++;
        part_end(store, part, false);
    }
}

static void on_output(struct session *session)
{
    ((struct part *)session)->cluster->has_work = true;
}

bool part_start(struct store *store, const struct part_params *params)
{
    struct cluster *cluster = store->cluster;
    struct part *part = calloc(1, sizeof *part);
    if (!part) {
        return false;
    }
    *part = (struct part){
        .session = {.kind = params->brings_copies ? SESSION_COPIER : SESSION_OWN,
                    .has_pool = true,
                    .patience_ns = cluster->stall_ns, // no other part's read lasts longer
                    .on_output = on_output},
        .cluster = cluster,
        .pull = params->pull,
        .link_id = params->peer->link_id,
        .node_id = params->peer->node_id,
        .asked_ns = clock_now_ns(),
        .request = {.common = params->common, .generation = params->generation},
    };
    buffer_append(&part->runs, params->runs, params->common.run_count * sizeof *params->runs);
    struct fetch_request request = params->common;
    request.timeout_ms = (uint32_t)MIN(request.timeout_ms, patience_ns(cluster) / NS_PER_MS);
    request.numa_node = -1;
    struct buffer body = {.failed = part->runs.failed};
    BUFFER_PUSH(&body, request);
    buffer_append(&body, part->runs.data, part->runs.size);
    purges_share(store, params->peer);
    const struct call *call = peer_call(store, params->peer, MESSAGE_FETCH, &body,
                                        (struct call){.on_reply = on_granted, .owner = part});
    buffer_free(&body);
    if (!call) {
        buffer_free(&part->runs);
        free(part);
        return false;
    }
    part->fetch_id = call->id;
    LIST_INSERT_HEAD(&cluster->parts, part, link);
    return true;
}

// ---- Reading and publishing ----

// A place has the end of a key and how often it was fetched. Another key takes it over.
static bool has_become_popular(struct cluster *cluster, const kvf_digest *key)
{
    uint32_t *place = &cluster->pull_counts[short_key(key) % PULL_COUNT_PLACES];
    uint32_t tag = (uint32_t)(short_key(key) >> 32) & ~PULL_COUNT_MASK;
    uint32_t count = (*place & ~PULL_COUNT_MASK) == tag ? (*place & PULL_COUNT_MASK) + 1 : 1;
    *place = count < POPULAR_PULLS ? tag | count : 0;
    return count >= POPULAR_PULLS;
}

static void publish(struct store *store, struct part *part)
{
    const struct shard_run *runs = part->runs.data;
    for (size_t i = 0; i < BUFFER_COUNT(part->runs, struct shard_run) && part->pieces.size > 0;
         i++) {
        struct chunk *chunk = index_find(&store->index, &runs[i].key);
        if (chunk && runs[i].counted_tokens > 0 &&
            has_become_popular(store->cluster, &chunk->key)) {
            chunk->is_copy = false;
        }
    }
    static const kvf_digest supersedes_none;
    struct message message = {
        {.type = MESSAGE_PUBLISH, .id = RESERVE_ID}, supersedes_none.bytes, sizeof supersedes_none};
    buffer_clear(&part->session.output);
    handle_publish(store, &part->session, &message);
    const struct frame *reply = part->session.output.data;
    part_end(store, part, !part->session.output.failed && reply->status == KVF_OK);
}

// The reserve's reply has an offset for each shard, or 0 for one that we have by now.
static void start_reading(struct store *store, struct part *part)
{
    size_t position = 0;
    struct message reply;
    size_t count = BUFFER_COUNT(part->pieces, struct transport_piece);
    bool is_granted = wire_next(&part->session.output, &position, &reply) == KVF_OK &&
                      reply.frame.status == KVF_OK;
    const uint64_t *offsets = is_granted ? MESSAGE_TAKE(&reply, uint64_t, count) : NULL;
    struct transport_piece *pieces = part->pieces.data;
    size_t wanted = 0;
    for (size_t i = 0; offsets && i < count; i++) {
        pieces[wanted] = pieces[i];
        pieces[wanted].local_offset = offsets[i];
        wanted += offsets[i] != 0;
    }
    part->pieces.size = wanted * sizeof *pieces;
    struct peer *peer = peer_on_link(store->cluster, part->link_id);
    if (offsets && wanted == 0) {
        publish(store, part);
    } else if (offsets && peer &&
               transport_read(store->cluster->transport, part->link_id, pieces, wanted,
                              part->fetch_id) == KVF_OK) {
        part->state = PART_READING;
        rate_begin(&store->peer_rate, clock_now_ns());
        peer->read_ns = peer->read_count++ == 0 ? clock_now_ns() : peer->read_ns;
    } else {
        part_end(store, part, false);
    }
}

void parts_advance(struct store *store)
{
    for (struct part *part = LIST_FIRST(&store->cluster->parts), *next; part; part = next) {
        next = LIST_NEXT(part, link);
        const struct buffer *output = &part->session.output;
        if (part->state == PART_RESERVING && (output->size > 0 || output->failed)) {
            start_reading(store, part);
        }
    }
}

void part_read_ended(struct store *store, const struct transport_event *event)
{
    struct part *part = LIST_FIRST(&store->cluster->parts);
    while (part && part->fetch_id != event->tag) {
        part = LIST_NEXT(part, link);
    }
    ASSERT(part != NULL);
    struct peer *peer = peer_on_link(store->cluster, part->link_id);
    if (peer) {
        peer->read_count--;
        peer->read_ns = clock_now_ns();
        peer->has_stalled = event->status != KVF_OK;
    }
    const struct transport_piece *pieces = part->pieces.data;
    uint64_t bytes = 0;
    for (size_t i = 0; i < BUFFER_COUNT(part->pieces, struct transport_piece); i++) {
        bytes += pieces[i].size_bytes;
    }
    rate_end(&store->peer_rate, event->status == KVF_OK ? bytes : 0, clock_now_ns());
    if (event->status != KVF_OK || clock_now_ns() >= part->lease_end_ns) {
        part_end(store, part, false);
        return;
    }
    store->counters.peer_read_bytes += bytes;
    publish(store, part);
}

// Those that are still asking end with their calls.
void parts_close(struct store *store)
{
    for (struct part *part = LIST_FIRST(&store->cluster->parts), *next; part; part = next) {
        next = LIST_NEXT(part, link);
        if (part->state != PART_ASKING) {
            part_end(store, part, false);
        }
    }
}
