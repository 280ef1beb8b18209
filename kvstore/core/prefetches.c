#include "kvstore/core/prefetches.h"

#include <stdlib.h>

#include "kvstore/core/store.h"

#define FETCH_BYTES (32 * MIB)

enum {
    MAX_FETCHES = 2,
    MAX_PREFETCHES = 1024,
    POOL_DIVISOR = 2, // more than this share of the pool would evict itself before it was loaded
    FETCH_TIMEOUT_MS = 30 * 1000,
};

struct prefetch {
    STAILQ_ENTRY(prefetch) link;
    uint64_t run_bytes;
    uint64_t first_id; // of its fetches; 0 before the first
    uint32_t run_count;
    uint32_t next_run;
    struct shard_run runs[];
};

struct prefetches {
    struct session session;
    STAILQ_HEAD(, prefetch) queue;
    uint32_t count;
    uint64_t queued_bytes;
    uint64_t last_id;
};

static struct prefetches *open_prefetches(struct store *store)
{
    if (!store->prefetches && (store->prefetches = calloc(1, sizeof *store->prefetches))) {
        store->prefetches->session = (struct session){.kind = SESSION_PREFETCHER, .has_pool = true};
        STAILQ_INIT(&store->prefetches->queue);
    }
    return store->prefetches;
}

// What finds no room is dropped: the load will fetch it.
bool handle_prefetch(struct store *store, struct session *session, struct message *message)
{
    (void)session;
    const struct prefetch_request *request = MESSAGE_TAKE(message, struct prefetch_request, 1);
    const struct shard_run *runs =
        request ? MESSAGE_TAKE(message, struct shard_run, request->run_count) : NULL;
    if (!runs || request->run_bytes == 0) {
        return false;
    }
    struct prefetches *all = open_prefetches(store);
    uint64_t room_bytes = all && all->count < MAX_PREFETCHES
                              ? store->pool.size_bytes / POOL_DIVISOR - all->queued_bytes
                              : 0;
    uint32_t count = (uint32_t)MIN(request->run_count, room_bytes / request->run_bytes);
    struct prefetch *prefetch = count > 0 ? malloc(sizeof *prefetch + count * sizeof *runs) : NULL;
    if (prefetch) {
        *prefetch = (struct prefetch){.run_bytes = request->run_bytes, .run_count = count};
        for (uint32_t i = 0; i < count; i++) {
            prefetch->runs[i] = runs[i];
            prefetch->runs[i].counted_tokens = 0;
        }
        STAILQ_INSERT_TAIL(&all->queue, prefetch, link);
        all->count++;
        all->queued_bytes += count * prefetch->run_bytes;
    }
    return true;
}

static void drop_first(struct prefetches *all)
{
    struct prefetch *prefetch = STAILQ_FIRST(&all->queue);
    STAILQ_REMOVE_HEAD(&all->queue, link);
    all->count--;
    all->queued_bytes -= prefetch->run_count * prefetch->run_bytes;
    free(prefetch);
}

// A prefetch ends at its first miss.
static void take_replies(struct store *store, struct prefetches *all)
{
    size_t position = 0;
    for (struct message reply; wire_next(&all->session.output, &position, &reply) == KVF_OK;) {
        const struct prefetch *first = STAILQ_FIRST(&all->queue);
        if (reply.frame.status != KVF_OK && first && first->first_id != 0 &&
            reply.frame.id >= first->first_id) {
            drop_first(all);
        }
    }
    buffer_clear(&all->session.output);
    for (struct ticket *ticket = LIST_FIRST(&all->session.tickets), *next; ticket; ticket = next) {
        next = LIST_NEXT(ticket, session_link);
        if (ticket->state >= TICKET_GRANTED) {
            ticket_end(store, ticket);
        }
    }
}

static bool a_client_waits(const struct store *store)
{
    for (enum ticket_state state = TICKET_WAITING; state <= TICKET_READING; state++) {
        const struct ticket *ticket;
        TAILQ_FOREACH(ticket, &store->tickets.in_state[state], state_link) {
            if (ticket->type == MESSAGE_FETCH && ticket->session->kind != SESSION_PREFETCHER) {
                return true;
            }
        }
    }
    return false;
}

static bool is_here(const struct store *store, const struct shard_run *run)
{
    const struct chunk *chunk = index_find(&store->index, &run->key);
    return chunk && chunk->covered != 0;
}

// A fetch brings all of its runs or none, so one that only a peer may have goes alone.
static uint32_t count_next_runs(const struct store *store, const struct prefetch *prefetch)
{
    uint64_t most_bytes = MIN(FETCH_BYTES, store->pool.size_bytes / 8);
    uint64_t most = MIN(MIN(most_bytes / prefetch->run_bytes, MAX_RUNS),
                        prefetch->run_count - prefetch->next_run);
    uint32_t count = 0;
    while (count < most && is_here(store, &prefetch->runs[prefetch->next_run + count])) {
        count++;
    }
    return MAX(count, 1);
}

static void start_fetch(struct store *store, struct prefetches *all, struct prefetch *prefetch)
{
    uint32_t count = count_next_runs(store, prefetch);
    struct fetch_request request = {count, FETCH_TIMEOUT_MS, -1, false};
    struct buffer body = {0};
    BUFFER_PUSH(&body, request);
    buffer_append(&body, prefetch->runs + prefetch->next_run, count * sizeof *prefetch->runs);
    struct message message = {{.type = MESSAGE_FETCH, .id = ++all->last_id}, body.data, body.size};
    prefetch->first_id = prefetch->first_id ? prefetch->first_id : all->last_id;
    prefetch->next_run += count;
    if (body.failed || !handle_fetch(store, &all->session, &message) ||
        prefetch->next_run == prefetch->run_count) {
        drop_first(all);
    }
    buffer_free(&body);
}

bool prefetches_advance(struct store *store)
{
    struct prefetches *all = store->prefetches;
    if (!all) {
        return false;
    }
    if (all->session.output.size > 0 || all->session.output.failed) {
        take_replies(store, all);
        return true;
    }
    struct prefetch *first = STAILQ_FIRST(&all->queue);
    if (!first || all->session.ticket_count >= MAX_FETCHES || a_client_waits(store)) {
        return false;
    }
    start_fetch(store, all, first);
    return true;
}

void prefetches_close(struct store *store)
{
    struct prefetches *all = store->prefetches;
    if (all) {
        while (!STAILQ_EMPTY(&all->queue)) {
            drop_first(all);
        }
        store_end_session(store, &all->session);
        free(all);
        store->prefetches = NULL;
    }
}
