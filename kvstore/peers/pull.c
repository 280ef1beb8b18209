// Brings the runs that we lack from whichever peers have them, in one part for each peer.
//
// A pull serves a client's fetch, a hand-off, or a peer's offer of what it will soon evict.
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/peers/state.h"

enum {
    MAX_ROUNDS = MAX_HOLDERS
};

struct pull {
    struct search search; // of each run; first, so that a search leads back to its pull
    LIST_ENTRY(pull) link;
    struct buffer runs;
    int32_t numa_node;
    uint64_t deadline_ns;
    uint64_t generation;
    uint32_t round_count;
    uint32_t part_count;
    bool is_over;
    bool is_for_offer; // and so brings no mere copies

    // Who waits for it, if anybody still does.
    struct ticket *ticket;
    struct session *asker; // an offerer or a claimer
    uint64_t offer_id;
    pull_callback *on_pulled;
};

static bool has_run(const struct store *store, const struct shard_run *run)
{
    const struct chunk *chunk = index_find(&store->index, &run->key);
    bool has = chunk != NULL;
    for (uint32_t i = 0; has && i < run->head_count; i++) {
        has = index_has_head(&store->index, chunk, run, run->first_head + i, SHARD_READABLE);
    }
    return has;
}

static void free_if_unwanted(struct store *store, struct pull *pull)
{
    if (pull->ticket || pull->asker) {
        return;
    }
    holds_forget(store, pull);
    search_end(store->cluster, &pull->search);
    if (pull->part_count == 0) {
        LIST_REMOVE(pull, link);
        buffer_free(&pull->runs);
        free(pull);
    }
}

static uint32_t count_arrived_tokens(const struct store *store, const struct pull *pull)
{
    const struct shard_run *runs = pull->runs.data;
    uint32_t count = 0;
    for (size_t i = 0; i < BUFFER_COUNT(pull->runs, struct shard_run); i++) {
        count += runs[i].group == 0 && has_run(store, &runs[i]) ? runs[i].token_count : 0;
    }
    return count;
}

// A fetch finds out by itself what came, when it is next tried.
static void finish(struct store *store, struct pull *pull, bool is_whole)
{
    pull->is_over = true;
    store->cluster->has_work = true;
    if (pull->asker && !pull->is_for_offer) {
        pull->on_pulled(store, pull->asker, count_arrived_tokens(store, pull));
    } else if (pull->asker && is_whole) {
        session_reply(pull->asker, MESSAGE_OFFER, pull->offer_id, NULL, 0);
    } else if (pull->asker) {
        session_refuse(pull->asker, MESSAGE_OFFER, pull->offer_id,
                       FAIL(KVF_MISS, "the chunks could not be fetched"));
    }
    pull->asker = NULL;
    free_if_unwanted(store, pull);
}

// The peer of the run before, if it has this one too, keeps the parts few and large.
static struct peer *choose_peer(const struct cluster *cluster, const struct sought *sought,
                                uint16_t group, const struct peer *last)
{
    struct peer *chosen = NULL;
    for (size_t i = 0; i < MAX_HOLDERS; i++) {
        struct peer *peer =
            sought->covered[i] >> group & 1 ? peer_to_ask(cluster, sought->holders[i]) : NULL;
        chosen = peer && (!chosen || peer == last) ? peer : chosen;
    }
    return chosen;
}

static void start_part(struct store *store, struct pull *pull, struct peer *peer,
                       struct buffer *runs)
{
    struct part_params params = {
        .peer = peer,
        .runs = runs->data,
        .common = {(uint32_t)BUFFER_COUNT(*runs, struct shard_run), ms_until(pull->deadline_ns),
                   pull->numa_node, true},
        .generation = pull->generation,
        .brings_copies = !pull->is_for_offer,
        .pull = pull,
    };
    pull->part_count += runs->size > 0 && part_start(store, &params);
    buffer_clear(runs);
}

static void start_round(struct store *store, struct pull *pull)
{
    const struct shard_run *runs = pull->runs.data;
    const struct sought *sought = pull->search.keys.data;
    struct buffer share = {0};
    struct peer *peer = NULL;
    bool is_whole = true;
    bool may_try = pull->round_count++ < MAX_ROUNDS && clock_now_ns() < pull->deadline_ns;
    for (size_t i = 0; i < BUFFER_COUNT(pull->runs, struct shard_run); i++) {
        if (has_run(store, &runs[i])) {
            continue;
        }
        is_whole = false;
        struct peer *next =
            may_try ? choose_peer(store->cluster, &sought[i], runs[i].group, peer) : NULL;
        if (!next) {
            buffer_clear(&share);
            pull->round_count = MAX_ROUNDS;
            break;
        }
        if (next != peer) {
            start_part(store, pull, peer, &share);
            peer = next;
        }
        BUFFER_PUSH(&share, runs[i]);
    }
    start_part(store, pull, peer, &share);
    buffer_free(&share);
    if (pull->part_count == 0) {
        finish(store, pull, is_whole);
    }
}

void pull_part_ended(struct store *store, struct pull *pull, uint64_t node_id, bool succeeded)
{
    struct sought *sought = pull->search.keys.data;
    for (size_t i = 0; !succeeded && i < BUFFER_COUNT(pull->search.keys, struct sought); i++) {
        for (size_t holder = 0; holder < MAX_HOLDERS; holder++) {
            if (sought[i].holders[holder] == node_id) {
                sought[i].covered[holder] = 0;
            }
        }
    }
    if (--pull->part_count > 0) {
        return;
    }
    if (pull->ticket || pull->asker) {
        start_round(store, pull);
    } else {
        free_if_unwanted(store, pull);
    }
}

static void on_found(struct store *store, struct search *search)
{
    start_round(store, (struct pull *)search);
}

// It holds all the request's chunks, or one part would evict what another had brought.
static struct pull *pull_create(struct store *store, const struct fetch_request *request,
                                const struct shard_run *runs, uint64_t deadline_ns,
                                uint64_t holder_id)
{
    struct pull *pull = calloc(1, sizeof *pull);
    if (!pull) {
        return NULL;
    }
    *pull = (struct pull){
        .search = {.deadline_ns = clock_now_ns() + patience_ns(store->cluster),
                   .on_done = on_found},
        .numa_node = request->numa_node,
        .deadline_ns = deadline_ns,
        .generation = store->purges.generation,
    };
    LIST_INSERT_HEAD(&store->cluster->pulls, pull, link);
    struct buffer keys = {0};
    bool is_sound = true;
    for (uint32_t i = 0; i < request->run_count; i++) {
        is_sound &= runs[i].group < MAX_GROUPS;
        BUFFER_PUSH(&keys, runs[i].key);
        if (!has_run(store, &runs[i])) {
            struct sought sought = {
                short_key(&runs[i].key), runs[i].anchor, {holder_id ? UINT16_MAX : 0}, {holder_id}};
            BUFFER_PUSH(&pull->runs, runs[i]);
            BUFFER_PUSH(&pull->search.keys, sought);
        }
    }
    if (!is_sound || keys.failed || pull->runs.failed || pull->search.keys.failed ||
        hold_start(store, pull, 0, keys.data, request->run_count) != KVF_OK) {
        free_if_unwanted(store, pull);
        pull = NULL;
    }
    buffer_free(&keys);
    return pull;
}

bool pull_start(struct store *store, struct ticket *ticket)
{
    const struct fetch_request *request = ticket->body.data;
    const struct shard_run *runs = (const struct shard_run *)(request + 1);
    struct pull *pull =
        ticket->pull ? NULL : pull_create(store, request, runs, ticket->deadline_ns, 0);
    if (!pull) {
        return false;
    }
    for (uint32_t i = 0; i < request->run_count; i++) {
        ticket->pulled_runs[i / 8] |= (uint8_t)(!has_run(store, &runs[i]) << i % 8);
    }
    pull->ticket = ticket;
    ticket->pull = pull;
    search_start(store, &pull->search);
    return true;
}

bool pull_is_going(const struct pull *pull)
{
    return !pull->is_over;
}

void pull_leave(struct store *store, struct ticket *ticket)
{
    ticket->pull->ticket = NULL;
    free_if_unwanted(store, ticket->pull);
    ticket->pull = NULL;
}

// The offerer is about to treat its own as copies. The pull's hold ranks ours anew when it ends.
static void adopt_copies(struct store *store, const struct fetch_request *request)
{
    const struct shard_run *runs = (const struct shard_run *)(request + 1);
    for (uint32_t i = 0; i < request->run_count; i++) {
        struct chunk *chunk = index_find(&store->index, &runs[i].key);
        if (chunk && chunk->space && chunk->is_copy) {
            chunk->is_copy = false;
            disk_enqueue(store, chunk, true);
        }
    }
}

bool pull_take_offer(struct store *store, struct guest *guest, struct message *message)
{
    const struct fetch_request *request = MESSAGE_TAKE(message, struct fetch_request, 1);
    const struct shard_run *runs =
        request ? MESSAGE_TAKE(message, struct shard_run, request->run_count) : NULL;
    if (!runs || request->run_count > MAX_RUNS) {
        return false;
    }
    uint64_t deadline_ns = deadline_after_ms(request->timeout_ms);
    struct pull *pull = store->engine_count == 0
                            ? pull_create(store, request, runs, deadline_ns, guest->node_id)
                            : NULL;
    if (!pull) {
        session_refuse(&guest->session, MESSAGE_OFFER, message->frame.id,
                       FAIL(KVF_BUSY, "this node has no room to spare"));
        return true;
    }
    pull->is_for_offer = true;
    pull->asker = &guest->session;
    pull->offer_id = message->frame.id;
    adopt_copies(store, request);
    start_round(store, pull);
    return true;
}

bool pull_for_claimer(struct store *store, const struct peer *peer, const struct shard_run *runs,
                      uint32_t run_count, struct session *claimer, pull_callback *on_pulled)
{
    struct fetch_request request = {.run_count = run_count, .numa_node = -1};
    uint64_t deadline_ns = clock_now_ns() + 2 * store->cluster->stall_ns;
    struct pull *pull = pull_create(store, &request, runs, deadline_ns, peer->node_id);
    if (pull) {
        pull->asker = claimer;
        pull->on_pulled = on_pulled;
        start_round(store, pull);
    }
    return pull != NULL;
}

void pulls_forget(struct store *store, const struct session *session)
{
    for (struct pull *pull = LIST_FIRST(&store->cluster->pulls), *next; pull; pull = next) {
        next = LIST_NEXT(pull, link);
        if (pull->asker == session) {
            pull->asker = NULL;
            free_if_unwanted(store, pull);
        }
    }
}
