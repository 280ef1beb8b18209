// Asks the directory where keys are, for a client's lookup or for a pull.
//
// Each run of keys with one anchor is one request, and all go at once. A chain has few such runs,
// however many nodes there are.
#include <stdlib.h>

#include "base/clock.h"
#include "kvstore/peers/state.h"

static void take_locations(struct cluster *cluster, struct search *search, uint32_t first_key,
                           struct message *reply)
{
    struct sought *keys = search->keys.data;
    for (const struct location *found; (found = MESSAGE_TAKE(reply, struct location, 1));) {
        uint64_t index = (uint64_t)first_key + found->key;
        if (index >= BUFFER_COUNT(search->keys, struct sought)) {
            continue;
        }
        if (found->tail_tokens > 0) {
            struct tail_place place = {(uint32_t)index, found->tail_tokens};
            BUFFER_PUSH(&search->tails, place);
            continue;
        }
        size_t free = 0;
        while (free < MAX_HOLDERS && keys[index].holders[free] != 0) {
            free++;
        }
        if (free < MAX_HOLDERS && peer_to_ask(cluster, found->node_id)) {
            keys[index].holders[free] = found->node_id;
            keys[index].covered[free] = found->covered;
        }
    }
}

static void on_located(struct store *store, const struct call *call, struct message *reply)
{
    struct search *search = call->owner;
    search->call_count--;
    if (reply && reply->frame.status == KVF_OK) {
        take_locations(store->cluster, search, call->detail, reply);
    }
}

static void ask_home(struct store *store, struct search *search, uint32_t first, uint32_t count)
{
    struct cluster *cluster = store->cluster;
    const struct sought *keys = (const struct sought *)search->keys.data + first;
    struct locate_request request = {count, search->wants_tails};
    struct buffer body = {0};
    BUFFER_PUSH(&body, request);
    for (uint32_t i = 0; i < count; i++) {
        BUFFER_PUSH(&body, keys[i].key);
    }
    struct peer *home = peer_for_anchor(cluster, keys->anchor, false);
    if (home && home->late_count == 0) {
        struct call call = {.on_reply = on_located, .owner = search, .detail = first};
        search->call_count += peer_call(store, home, MESSAGE_LOCATE, &body, call) != NULL;
    } else if (!home && !body.failed) {
        struct buffer found = {0};
        const uint64_t *short_keys = (const uint64_t *)((struct locate_request *)body.data + 1);
        hint_table_locate(&cluster->directory, cluster->node_id, &request, short_keys, &found);
        take_locations(cluster, search, first,
                       &(struct message){.rest = found.data, .rest_bytes = found.size});
        buffer_free(&found);
    }
    buffer_free(&body);
}

void search_start(struct store *store, struct search *search)
{
    const struct sought *keys = search->keys.data;
    uint32_t count = (uint32_t)BUFFER_COUNT(search->keys, struct sought);
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && keys[end].anchor == keys[first].anchor &&
               end - first < MAX_LOCATE_KEYS) {
            end++;
        }
        ask_home(store, search, first, end - first);
    }
    search->is_going = true;
    LIST_INSERT_HEAD(&store->cluster->searches, search, link);
}

static void stop(struct cluster *cluster, struct search *search, bool has_timed_out)
{
    if (search->is_going) {
        search->is_going = false;
        LIST_REMOVE(search, link);
    }
    if (search->call_count > 0) {
        search->call_count = 0;
        peers_give_up(cluster, search, has_timed_out);
    }
}

void search_end(struct cluster *cluster, struct search *search)
{
    stop(cluster, search, false);
    buffer_free(&search->keys);
    buffer_free(&search->tails);
}

void searches_finish(struct store *store, uint64_t now_ns)
{
    for (struct search *search = LIST_FIRST(&store->cluster->searches), *next; search;
         search = next) {
        next = LIST_NEXT(search, link);
        if (search->call_count == 0 || now_ns >= search->deadline_ns) {
            store->counters.peer_timeouts += search->call_count;
            stop(store->cluster, search, true);
            search->on_done(store, search);
        }
    }
}

uint64_t searches_deadline(const struct cluster *cluster)
{
    uint64_t deadline_ns = NO_DEADLINE;
    const struct search *search;
    LIST_FOREACH(search, &cluster->searches, link) {
        deadline_ns = MIN(deadline_ns, search->call_count > 0 ? search->deadline_ns : 0);
    }
    return deadline_ns;
}

// ---- A client's lookup ----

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
