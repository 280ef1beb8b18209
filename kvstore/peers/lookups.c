// A client's lookup that waits for the directory to say what the peers have.
#include <stdlib.h>

#include "base/clock.h"
#include "kvstore/peers/state.h"

struct lookup {
    struct search search; // first, so that a search leads back to its lookup
    LIST_ENTRY(lookup) link;
    struct session *session;
    uint64_t id;
    uint64_t started_ns;
    uint32_t first_key;
    struct buffer body;
};

static void lookup_free(struct cluster *cluster, struct lookup *lookup)
{
    search_end(cluster, &lookup->search);
    LIST_REMOVE(lookup, link);
    buffer_free(&lookup->body);
    free(lookup);
}

static void on_looked_up(struct store *store, struct search *search)
{
    struct lookup *lookup = (struct lookup *)search;
    const struct sought *keys = search->keys.data;
    struct buffer covered = {0};
    for (size_t i = 0; i < BUFFER_COUNT(search->keys, struct sought); i++) {
        uint16_t groups = 0;
        for (size_t holder = 0; holder < MAX_HOLDERS; holder++) {
            groups |= keys[i].covered[holder];
        }
        BUFFER_PUSH(&covered, groups);
    }
    struct peer_states peers = {lookup->first_key, (uint32_t)BUFFER_COUNT(covered, uint16_t),
                                covered.data, &search->tails};
    lookup_answer(store, lookup->session, lookup->id, lookup->body.data, &peers,
                  lookup->started_ns);
    buffer_free(&covered);
    lookup_free(store->cluster, lookup);
}

bool cluster_look_up(struct store *store, struct session *session, const struct message *message,
                     uint32_t first_key)
{
    struct cluster *cluster = store->cluster;
    struct lookup *lookup = calloc(1, sizeof *lookup);
    if (!lookup) {
        return false;
    }
    const struct lookup_request *request = (const struct lookup_request *)message->rest;
    const kvf_digest *keys = (const kvf_digest *)(request + 1);
    const uint16_t *anchors = (const uint16_t *)(keys + request->key_count);
    uint64_t now_ns = clock_now_ns();
    *lookup = (struct lookup){
        .search = {.wants_tails = request->tails != TAILS_NONE,
                   .deadline_ns = now_ns + cluster->timeout_ns,
                   .on_done = on_looked_up},
        .session = session,
        .id = message->frame.id,
        .started_ns = now_ns,
        .first_key = first_key,
    };
    LIST_INSERT_HEAD(&cluster->lookups, lookup, link);
    buffer_append(&lookup->body, message->rest, message->rest_bytes);
    for (uint32_t i = first_key; i < request->key_count; i++) {
        struct sought sought = {.key = short_key(&keys[i]), .anchor = anchors[i]};
        BUFFER_PUSH(&lookup->search.keys, sought);
    }
    if (lookup->body.failed) {
        lookup_free(cluster, lookup);
        return false;
    }
    search_start(store, &lookup->search);
    return true;
}

void lookups_forget(struct store *store, const struct session *session)
{
    for (struct lookup *lookup = LIST_FIRST(&store->cluster->lookups), *next; lookup;
         lookup = next) {
        next = LIST_NEXT(lookup, link);
        if (lookup->session == session) {
            lookup_free(store->cluster, lookup);
        }
    }
}
