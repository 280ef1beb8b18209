// Tells the directory of our chunks. A hint's home is the node that its chunk's anchor picks, and
// it lives there as long as our link to that node.
#include "kvstore/peers/state.h"

#define OWN_HOME UINT32_MAX

enum {
    REHOMED_IN_A_ROUND = 8192,
    HINTS_IN_A_FRAME = 8192,
};

// As chunk->home has it. 0 is none.
static uint32_t name_home(const struct peer *peer)
{
    return peer ? (uint32_t)(peer->link_id % (OWN_HOME - 1)) + 1 : OWN_HOME;
}

static void tell(struct store *store, uint32_t home, const struct chunk *chunk, uint16_t covered)
{
    struct cluster *cluster = store->cluster;
    struct hint hint = {.key = short_key(&chunk->key), .covered = covered};
    const struct chunk *parent = index_chunk(&store->index, chunk->parent);
    if (parent && chunk->token_count < chunk->space->shape.chunk_tokens) {
        hint.parent = short_key(&parent->key);
        hint.tail_tokens = chunk->token_count;
    }
    if (home == OWN_HOME) {
        hint_table_put(&cluster->directory, cluster->node_id, &hint);
    }
    struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        if (peer->is_up && name_home(peer) == home) {
            BUFFER_PUSH(&peer->hints, hint);
        }
    }
}

static uint32_t home_of(const struct cluster *cluster, const struct chunk *chunk)
{
    return chunk->covered ? name_home(peer_for_anchor(cluster, chunk->anchor, false)) : 0;
}

void cluster_advertise(struct store *store, struct chunk *chunk)
{
    uint32_t home = home_of(store->cluster, chunk);
    if (chunk->home != home) {
        tell(store, chunk->home, chunk, 0);
    }
    chunk->home = home;
    tell(store, home, chunk, chunk->covered);
}

bool hints_rehome(struct store *store)
{
    struct cluster *cluster = store->cluster;
    if (cluster->next_rehomed == 0) {
        return false;
    }
    uint32_t end = MIN(cluster->next_rehomed + REHOMED_IN_A_ROUND, store->index.chunks.next_unused);
    for (uint32_t id = cluster->next_rehomed; id < end; id++) {
        struct chunk *chunk = index_chunk(&store->index, id);
        if (chunk->space && chunk->home != home_of(cluster, chunk)) {
            cluster_advertise(store, chunk);
        }
    }
    cluster->next_rehomed = end < store->index.chunks.next_unused ? end : 0;
    return cluster->next_rehomed != 0;
}

void hints_flush(struct peer *peer)
{
    const size_t frame_bytes = HINTS_IN_A_FRAME * sizeof(struct hint);
    for (size_t at = 0; at < peer->hints.size; at += frame_bytes) {
        wire_put(&peer->output, MESSAGE_HINTS, 0, (const char *)peer->hints.data + at,
                 MIN(frame_bytes, peer->hints.size - at));
    }
    peer->output.failed |= peer->hints.failed;
    buffer_clear(&peer->hints);
}
