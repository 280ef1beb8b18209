#include "kvstore/core/tickets.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/status.h"
#include "kvstore/core/residency.h"
#include "kvstore/peers/cluster.h"

enum {
    PATIENCE_MS = 1000,
    MAX_SESSION_TICKETS = 4096,
    OVERDUE_POOL_DIVISOR = 4, // a client that keeps more than this share overdue gets no more
};

void tickets_open(struct tickets *tickets)
{
    *tickets = (struct tickets){.next_deadline_ns = NO_DEADLINE};
    for (size_t state = 0; state < TICKET_STATES; state++) {
        TAILQ_INIT(&tickets->in_state[state]);
    }
}

static void set_state(struct store *store, struct ticket *ticket, enum ticket_state state)
{
    TAILQ_REMOVE(&store->tickets.in_state[ticket->state], ticket, state_link);
    ticket->state = state;
    if (ticket->pull) {
        pull_leave(store, ticket);
    }
    TAILQ_INSERT_TAIL(&store->tickets.in_state[state], ticket, state_link);
}

struct ticket *ticket_find(const struct session *session, uint64_t id)
{
    struct ticket *ticket = LIST_FIRST(&session->tickets);
    while (ticket && ticket->id != id) {
        ticket = LIST_NEXT(ticket, session_link);
    }
    return ticket;
}

bool ticket_pin(struct store *store, struct ticket *ticket, struct chunk *chunk)
{
    buffer_append(&ticket->chunks, &chunk, sizeof(struct chunk *));
    if (!ticket->chunks.failed) {
        residency_pin(store, chunk);
    }
    return !ticket->chunks.failed;
}

bool ticket_claim(struct ticket *ticket, struct claim claim)
{
    BUFFER_PUSH(&ticket->claims, claim);
    ticket->claimed_pages += ticket->claims.failed ? 0 : claim.shard->page_count;
    return !ticket->claims.failed;
}

static void kill_unpublished(struct ticket *ticket)
{
    struct claim *claims = ticket->claims.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->claims, struct claim); i++) {
        if (claims[i].shard->flags & SHARD_FILLING) {
            claims[i].shard->flags |= SHARD_DEAD;
        }
    }
}

static void let_go(struct store *store, struct ticket *ticket)
{
    kill_unpublished(ticket);
    struct chunk **chunks = ticket->chunks.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->chunks, struct chunk *); i++) {
        residency_unpin(store, chunks[i]);
    }
    buffer_clear(&ticket->chunks);
    buffer_clear(&ticket->claims);
    buffer_clear(&ticket->reply);
    ticket->claimed_pages = 0;
}

void ticket_end(struct store *store, struct ticket *ticket)
{
    if (ticket->state == TICKET_OVERDUE) {
        ticket->session->overdue_pages -= ticket->claimed_pages;
        store->tickets.overdue_pages -= ticket->claimed_pages;
    }
    let_go(store, ticket);
    if (ticket->pull) {
        pull_leave(store, ticket);
    }
    TAILQ_REMOVE(&store->tickets.in_state[ticket->state], ticket, state_link);
    LIST_REMOVE(ticket, session_link);
    ticket->session->ticket_count--;
    store->tickets.count--;
    buffer_free(&ticket->body);
    buffer_free(&ticket->chunks);
    buffer_free(&ticket->claims);
    buffer_free(&ticket->reply);
    free(ticket);
}

static void count_failure(struct counters *counters, const struct ticket *ticket, kvf_status status)
{
    if (ticket->type == MESSAGE_RESERVE) {
        enum drop_reason reason = status == KVF_TIMEOUT ? DROP_TIMEOUT : DROP_NO_ROOM;
        counters->dropped_stores[status == KVF_PURGED ? DROP_PURGED : reason]++;
    } else if (status == KVF_MISS && ticket->pull) {
        counters->misses[MISS_PEER]++;
    } else if (status == KVF_MISS) {
        counters->misses[ticket->state == TICKET_READING ? MISS_DISK_ERROR : MISS_EVICTED]++;
    } else {
        counters->misses[status == KVF_TIMEOUT ? MISS_TIMEOUT : MISS_NO_ROOM]++;
    }
}

static void refuse(struct store *store, struct ticket *ticket, kvf_status status)
{
    if (ticket->session->kind != SESSION_PREFETCHER) {
        count_failure(&store->counters, ticket, status);
    }
    session_refuse(ticket->session, ticket->type, ticket->id, status);
    ticket_end(store, ticket);
}

static void grant(struct store *store, struct ticket *ticket)
{
    if (ticket->type == MESSAGE_FETCH) {
        fetch_count_hits(store, ticket);
    }
    set_state(store, ticket, TICKET_GRANTED);
    if (ticket->session->kind == SESSION_GUEST) {
        cluster_grant(store, ticket);
    } else {
        session_reply(ticket->session, ticket->type, ticket->id, ticket->reply.data,
                      ticket->reply.size);
    }
}

static void look_at_reads(struct store *store, struct ticket *ticket)
{
    kvf_status status = fetch_progress(ticket);
    if (status == KVF_OK) {
        grant(store, ticket);
    } else if (status != KVF_PENDING) {
        refuse(store, ticket, status);
    }
}

// Granted tickets usually end at the speed of the bus, so anyone may wait a little for them.
static bool room_may_come(const struct store *store, const struct ticket *ticket)
{
    const struct fetch_request *request = ticket->body.data;
    bool has_granted = !TAILQ_EMPTY(&store->tickets.in_state[TICKET_GRANTED]);
    if (!request->waits_for_disk) {
        return has_granted && ticket->patient_until_ns != 0;
    }
    return has_granted || disk_is_busy(&store->disk) ||
           !TAILQ_EMPTY(&store->tickets.in_state[TICKET_READING]);
}

static bool may_turn_to_peers(const struct session *session)
{
    return session->kind == SESSION_CLIENT || session->kind == SESSION_PREFETCHER;
}

// Returns whether the ticket goes on waiting for room.
static bool try_to_admit(struct store *store, struct ticket *ticket)
{
    bool reserving = ticket->type == MESSAGE_RESERVE;
    kvf_status status = reserving ? reserve_check(store, ticket) : KVF_OK;
    if (status == KVF_PENDING || (ticket->pull && pull_is_going(ticket->pull))) {
        ticket->obstacle = OBSTACLE_TICKET;
        return false;
    }
    if (status == KVF_OK) {
        status = reserving ? reserve_admit(store, ticket) : fetch_admit(store, ticket);
    }
    if (status == KVF_OK && reserving) {
        grant(store, ticket);
    } else if (status == KVF_OK) {
        set_state(store, ticket, TICKET_READING);
        look_at_reads(store, ticket);
    } else if (status == KVF_MISS && store->cluster && may_turn_to_peers(ticket->session) &&
               pull_start(store, ticket)) {
        let_go(store, ticket);
        ticket->obstacle = OBSTACLE_TICKET;
    } else if (status != KVF_PENDING) {
        refuse(store, ticket, status);
    } else if (room_may_come(store, ticket)) {
        let_go(store, ticket);
        ticket->obstacle = OBSTACLE_ROOM;
        return true;
    } else {
        refuse(store, ticket, FAIL(KVF_BUSY, "nothing can be evicted from the RAM tier"));
    }
    return false;
}

static uint64_t next_time_of(const struct ticket *ticket)
{
    bool is_patient = ticket->state == TICKET_WAITING && ticket->patient_until_ns != 0;
    return is_patient ? MIN(ticket->patient_until_ns, ticket->deadline_ns) : ticket->deadline_ns;
}

bool ticket_start(struct store *store, struct session *session, const struct message *request)
{
    if (!session->has_pool || ticket_find(session, request->frame.id)) {
        return false;
    }
    struct ticket *ticket = calloc(1, sizeof *ticket);
    if (!ticket) {
        session_refuse(session, request->frame.type, request->frame.id, FAIL_NO_MEMORY());
        return true;
    }
    ticket->session = session;
    ticket->id = request->frame.id;
    ticket->type = request->frame.type;
    ticket->started_ns = clock_now_ns();
    ticket->deadline_ns =
        deadline_after_ms(((const struct fetch_request *)request->rest)->timeout_ms);
    ticket->patient_until_ns =
        ticket->started_ns + MAX(session->patience_ns, PATIENCE_MS * NS_PER_MS);
    buffer_append(&ticket->body, request->rest, request->rest_bytes);
    LIST_INSERT_HEAD(&session->tickets, ticket, session_link);
    TAILQ_INSERT_TAIL(&store->tickets.in_state[TICKET_WAITING], ticket, state_link);
    session->ticket_count++;
    store->tickets.count++;
    store->tickets.next_deadline_ns = MIN(store->tickets.next_deadline_ns, next_time_of(ticket));

    uint64_t most_overdue_pages = store->pool.size_bytes / PAGE_BYTES / OVERDUE_POOL_DIVISOR;
    if (ticket->body.failed) {
        refuse(store, ticket, FAIL_NO_MEMORY());
    } else if (session->ticket_count > MAX_SESSION_TICKETS ||
               session->overdue_pages > most_overdue_pages) {
        refuse(store, ticket, FAIL(KVF_BUSY, "this client has too much unfinished"));
    } else {
        try_to_admit(store, ticket);
    }
    return true;
}

static void make_overdue(struct store *store, struct ticket *ticket)
{
    // Others may now store these shards.
    kill_unpublished(ticket);
    struct chunk **chunks = ticket->chunks.data;
    for (size_t i = 0; i < BUFFER_COUNT(ticket->chunks, struct chunk *); i++) {
        residency_refresh(store, chunks[i]);
    }
    set_state(store, ticket, TICKET_OVERDUE);
    ticket->session->overdue_pages += ticket->claimed_pages;
    store->tickets.overdue_pages += ticket->claimed_pages;
}

static void end_those_due(struct store *store, uint64_t now_ns)
{
    struct tickets *tickets = &store->tickets;
    tickets->next_deadline_ns = NO_DEADLINE;
    for (enum ticket_state state = 0; state < TICKET_OVERDUE; state++) {
        for (struct ticket *ticket = TAILQ_FIRST(&tickets->in_state[state]), *next; ticket;
             ticket = next) {
            next = TAILQ_NEXT(ticket, state_link);
            ticket->patient_until_ns =
                ticket->patient_until_ns > now_ns ? ticket->patient_until_ns : 0;
            if (ticket->deadline_ns > now_ns) {
                tickets->next_deadline_ns = MIN(tickets->next_deadline_ns, next_time_of(ticket));
            } else if (state == TICKET_GRANTED && ticket->session->kind == SESSION_GUEST) {
                ticket_end(store, ticket); // a peer only reads, and a late read fails its checksum
            } else if (state == TICKET_GRANTED) {
                make_overdue(store, ticket);
            } else {
                refuse(store, ticket, FAIL(KVF_TIMEOUT, "the deadline passed in the store"));
            }
        }
    }
}

// Stops at the first that must wait on, since those behind it would find no more room than it did.
// Stores that may not wait for the disk are looked at all the same.
static void admit_waiting(struct store *store, enum message_type type)
{
    bool is_full = false;
    for (struct ticket *ticket = TAILQ_FIRST(&store->tickets.in_state[TICKET_WAITING]), *next;
         ticket; ticket = next) {
        next = TAILQ_NEXT(ticket, state_link);
        if (ticket->type == type &&
            (!is_full || ticket->obstacle == OBSTACLE_TICKET || !room_may_come(store, ticket))) {
            is_full |= try_to_admit(store, ticket);
        }
    }
}

uint64_t tickets_advance(struct store *store, uint64_t now_ns)
{
    struct tickets *tickets = &store->tickets;
    if (tickets->reads_finished) {
        tickets->reads_finished = false;
        for (struct ticket *ticket = TAILQ_FIRST(&tickets->in_state[TICKET_READING]), *next; ticket;
             ticket = next) {
            next = TAILQ_NEXT(ticket, state_link);
            look_at_reads(store, ticket);
        }
    }
    if (now_ns >= tickets->next_deadline_ns) {
        end_those_due(store, now_ns);
    }
    admit_waiting(store, MESSAGE_FETCH);
    admit_waiting(store, MESSAGE_RESERVE);
    return tickets->next_deadline_ns;
}

static void drop_corrupt(struct store *store, const struct claim *claim)
{
    store->counters.checksum_failures++;
    if (!(claim->shard->flags & SHARD_DEAD)) {
        LOG_WARNING("chunk %.16s, read from %s, failed its checksum and was dropped",
                    digest_to_hex(&claim->chunk->key).text, claim->from_disk ? "disk" : "RAM");
        if (store->cluster) {
            cluster_suspect(store, &claim->chunk->key);
        }
        residency_kill(store, claim->chunk, SHARD_FILLING);
        store->tickets.reads_finished = true;
    }
}

bool handle_release(struct store *store, struct session *session, struct message *message)
{
    struct ticket *ticket = ticket_find(session, message->frame.id);
    if (!ticket) {
        return true; // it was refused while this message was on its way
    }
    const struct claim *claims = ticket->claims.data;
    bool was_granted = ticket->state >= TICKET_GRANTED;
    store->counters.misses[MISS_CORRUPT] += message->rest_bytes > 0;
    for (const uint64_t *piece; (piece = MESSAGE_TAKE(message, uint64_t, 1));) {
        if (!was_granted || ticket->type != MESSAGE_FETCH ||
            *piece >= BUFFER_COUNT(ticket->claims, struct claim)) {
            return false;
        }
        drop_corrupt(store, &claims[*piece]);
    }
    if (ticket->type == MESSAGE_RESERVE) {
        store->counters.dropped_stores[DROP_ABANDONED]++;
    } else if (was_granted) {
        histogram_add(&store->counters.durations[TIMED_LOAD], clock_now_ns() - ticket->started_ns);
    }
    ticket_end(store, ticket);
    return true;
}

void tickets_silence(struct store *store, struct session *session)
{
    for (struct ticket *ticket = LIST_FIRST(&session->tickets), *next; ticket; ticket = next) {
        next = LIST_NEXT(ticket, session_link);
        if (ticket->state == TICKET_GRANTED) {
            make_overdue(store, ticket);
        } else if (ticket->state != TICKET_OVERDUE) {
            ticket_end(store, ticket);
        }
    }
}

void tickets_forget(struct store *store, struct session *session)
{
    for (struct ticket *ticket = LIST_FIRST(&session->tickets), *next; ticket; ticket = next) {
        next = LIST_NEXT(ticket, session_link);
        store->counters.dropped_stores[DROP_ABANDONED] += ticket->type == MESSAGE_RESERVE;
        ticket_end(store, ticket);
    }
}
