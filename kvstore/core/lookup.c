// Answers lookups, which change nothing. The client decides what the states add up to.
#include "base/clock.h"
#include "kvstore/core/store.h"

enum {
    MAX_TAILS = 1024
};

static struct chunk_state state_of(const struct chunk *chunk)
{
    if (!chunk) {
        return (struct chunk_state){0};
    }
    return (struct chunk_state){chunk->covered, chunk->covered_in_ram, chunk->first_shard != 0};
}

// Returns how many keys pass: the root of a chain always does.
static uint32_t list_states(const struct index *index, const struct lookup_request *request,
                            const kvf_digest *keys, struct buffer *states)
{
    for (uint32_t i = 0; i < request->key_count; i++) {
        struct chunk_state state = state_of(index_find(index, &keys[i]));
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

bool handle_lookup(struct store *store, struct session *session, struct message *message)
{
    uint64_t start_ns = clock_now_ns();
    const struct lookup_request *request = MESSAGE_TAKE(message, struct lookup_request, 1);
    const kvf_digest *keys = request ? MESSAGE_TAKE(message, kvf_digest, request->key_count) : NULL;
    if (!keys || request->key_count == 0 || request->tails > TAILS_OF_ALL) {
        return false;
    }
    struct buffer states = {0};
    struct buffer tails = {0};
    uint32_t passed = list_states(&store->index, request, keys, &states);
    if (request->tails != TAILS_NONE) {
        uint32_t first = request->tails == TAILS_OF_ALL ? 0 : passed - 1;
        list_tails(&store->index, keys, first, passed, &tails);
    }
    struct lookup_reply reply = {(uint32_t)BUFFER_COUNT(states, struct chunk_state),
                                 (uint32_t)BUFFER_COUNT(tails, struct tail_place)};
    size_t start = wire_begin(&session->output, MESSAGE_LOOKUP, message->frame.id, KVF_OK);
    BUFFER_PUSH(&session->output, reply);
    buffer_append(&session->output, tails.data, tails.size);
    buffer_append(&session->output, states.data, states.size);
    wire_end(&session->output, start);
    session->on_output(session);
    buffer_free(&states);
    buffer_free(&tails);
    histogram_add(&store->counters.durations[TIMED_LOOKUP], clock_now_ns() - start_ns);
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
