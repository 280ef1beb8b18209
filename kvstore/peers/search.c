// Asks the directory where keys are, for a client's lookup or for a pull.
//
// Each run of keys with one anchor is one request, and all go at once. A chain has few such runs,
// however many nodes there are.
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
            struct tail_place tail = {(uint32_t)index, found->tail_tokens};
            BUFFER_PUSH(&search->tails, tail);
            continue;
        }
        size_t place = 0;
        while (place < MAX_HOLDERS && keys[index].holders[place] != 0) {
            place++;
        }
        if (place < MAX_HOLDERS && peer_to_ask(cluster, found->node_id)) {
            keys[index].holders[place] = found->node_id;
            keys[index].covered[place] = found->covered;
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
