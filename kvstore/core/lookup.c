// Answers lookups, which change nothing. The client decides what the states add up to.
#include "base/clock.h"
#include "kvstore/peers/cluster.h"

enum {
    MAX_TAILS = 1024
};

static uint64_t bytes_only_on_disk(const struct index *index, const struct chunk *chunk)
{
    uint64_t pages = 0;
    FOR_EACH_SHARD(shard, index, chunk) {
        pages +=
            (shard->flags & (SHARD_READABLE | SHARD_DEAD)) == SHARD_ON_DISK ? shard->page_count : 0;
    }
    return pages * PAGE_BYTES;
}

static struct chunk_state state_of(const struct index *index, const struct chunk *chunk,
                                   const struct peer_states *peers, uint32_t key)
{
    struct chunk_state state = {0};
    if (chunk) {
        state = (struct chunk_state){
            chunk->covered, chunk->covered_in_ram, 0, chunk->first_shard != 0,
            chunk->covered == chunk->covered_in_ram ? 0 : bytes_only_on_disk(index, chunk)};
    }
    if (peers && key >= peers->first_key && key - peers->first_key < peers->key_count) {
        state.at_peers = peers->covered[key - peers->first_key] & ~state.covered;
        state.covered |= state.at_peers;
    }
    return state;
}

// Returns how many keys pass: the root of a chain always does.
static uint32_t list_states(const struct index *index, const struct lookup_request *request,
                            const struct peer_states *peers, struct buffer *states)
{
    const kvf_digest *keys = (const kvf_digest *)(request + 1);
    for (uint32_t i = 0; i < request->key_count; i++) {
        struct chunk_state state = state_of(index, index_find(index, &keys[i]), peers, i);
        BUFFER_PUSH(states, state);
        bool is_root = i == 0 && request->tails != TAILS_NONE;
        if (!is_root && (state.covered & request->needed_groups) != request->needed_groups) {
            return i;
        }
    }
    return request->key_count;
}

// The deepest first, since the list may be cut.
static void list_tails(const struct index *index, const kvf_digest *keys, uint32_t first,
                       uint32_t end, struct buffer *tails)
{
    for (uint32_t i = end; i > first && BUFFER_COUNT(*tails, struct tail_place) < MAX_TAILS; i--) {
        const struct chunk *parent = index_find(index, &keys[i - 1]);
        for (const struct tail *tail = parent ? index_tail(index, parent->first_tail) : NULL; tail;
             tail = index_tail(index, tail->next)) {
            struct tail_place place = {i - 1, tail->token_count};
            BUFFER_PUSH(tails, place);
        }
    }
}

static void add_peers_tails(const struct peer_states *peers, uint32_t first, uint32_t end,
                            struct buffer *tails)
{
    const struct tail_place *places = peers->tails->data;
    for (size_t i = BUFFER_COUNT(*peers->tails, struct tail_place);
         i-- > 0 && BUFFER_COUNT(*tails, struct tail_place) < 2 * MAX_TAILS;) {
        struct tail_place place = {peers->first_key + places[i].parent, places[i].token_count};
        if (place.parent >= first && place.parent < end) {
            BUFFER_PUSH(tails, place);
        }
    }
}

// The first key of which the peers may have more than we do, counting the tails beneath it. A tail
// beneath the root is worth a request only for a short prompt.
static uint32_t first_to_ask(const struct store *store, const struct lookup_request *request)
{
    if (!store->cluster) {
        return request->key_count;
    }
    const kvf_digest *keys = (const kvf_digest *)(request + 1);
    bool is_chain = request->tails != TAILS_NONE;
    uint32_t first = is_chain;
    for (const struct chunk *chunk; first < request->key_count; first++) {
        chunk = index_find(&store->index, &keys[first]);
        if (!chunk || !chunk->space ||
            chunk->covered != (1U << chunk->space->shape.group_count) - 1) {
            break;
        }
    }
    return is_chain && (first > 1 || request->key_count <= 2) ? first - 1 : first;
}

void lookup_answer(struct store *store, struct session *session, uint64_t id,
                   const struct lookup_request *request, const struct peer_states *peers,
                   uint64_t started_ns)
{
    struct buffer states = {0};
    struct buffer tails = {0};
    uint32_t passed = list_states(&store->index, request, peers, &states);
    if (request->tails != TAILS_NONE) {
        uint32_t first = request->tails == TAILS_OF_ALL ? 0 : passed - 1;
        list_tails(&store->index, (const kvf_digest *)(request + 1), first, passed, &tails);
        if (peers) {
            add_peers_tails(peers, first, passed, &tails);
        }
    }
    struct lookup_reply reply = {
        .state_count = (uint32_t)BUFFER_COUNT(states, struct chunk_state),
        .tail_count = (uint32_t)BUFFER_COUNT(tails, struct tail_place),
        .peers_unasked = request->is_local && first_to_ask(store, request) < request->key_count,
        .disk_bytes_per_second = disk_read_rate(&store->disk),
        .peer_bytes_per_second = rate_bytes_per_second(&store->peer_rate),
    };
    size_t start = wire_begin(&session->output, MESSAGE_LOOKUP, id, KVF_OK);
    BUFFER_PUSH(&session->output, reply);
    buffer_append(&session->output, tails.data, tails.size);
    buffer_append(&session->output, states.data, states.size);
    wire_end(&session->output, start);
    session->on_output(session);
    buffer_free(&states);
    buffer_free(&tails);
    histogram_add(&store->counters.durations[TIMED_LOOKUP], clock_now_ns() - started_ns);
}

bool handle_lookup(struct store *store, struct session *session, struct message *message)
{
    uint64_t started_ns = clock_now_ns();
    struct message whole = *message;
    const struct lookup_request *request = MESSAGE_TAKE(message, struct lookup_request, 1);
    if (!request || request->key_count == 0 || request->tails > TAILS_OF_ALL ||
        !MESSAGE_TAKE(message, kvf_digest, request->key_count) ||
        !MESSAGE_TAKE(message, uint16_t, request->key_count)) {
        return false;
    }
    uint32_t first = request->is_local ? request->key_count : first_to_ask(store, request);
    if (first == request->key_count || !cluster_look_up(store, session, &whole, first)) {
        lookup_answer(store, session, message->frame.id, request, NULL, started_ns);
    }
    return true;
}

bool handle_outcome(struct store *store, struct session *session, struct message *message)
{
    (void)session;
    const struct lookup_outcome *outcome = MESSAGE_TAKE(message, struct lookup_outcome, 1);
    if (!outcome) {
        return false;
    }
    store->counters.lookups++;
    store->counters.lookup_tokens += outcome->asked_tokens;
    store->counters.matched_tokens += outcome->matched_tokens;
    if (outcome->matched_tokens == 0) {
        store->counters.misses[outcome->saw_shards ? MISS_INCOMPLETE : MISS_ABSENT]++;
    }
    return true;
}
