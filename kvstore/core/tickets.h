// A ticket is a client's claim on pool memory: to write it (a reserve) or to read it (a fetch).
//
//   WAITING   for room, another ticket or the peers. It pins nothing, so tickets cannot deadlock.
//   READING   a fetch whose shards are on their way from disk.
//   GRANTED   the client has the offsets.
//   OVERDUE   past its deadline, or its client is gone. Nothing of it will be published, but its
//             memory stays out of use until the client releases it or can touch it no more.
#ifndef KVFERRY_KVSTORE_CORE_TICKETS_H
#define KVFERRY_KVSTORE_CORE_TICKETS_H

#include <sys/queue.h>

#include "kvstore/wire.h"

struct pull;
struct session;
struct store;

enum ticket_state {
    TICKET_WAITING,
    TICKET_READING,
    TICKET_GRANTED,
    TICKET_OVERDUE,
    TICKET_STATES
};

// What kept a WAITING ticket out when it was last tried.
enum obstacle {
    OBSTACLE_ROOM,
    OBSTACLE_TICKET, // which has its parent, or is filling one of its shards; or its pull
};

// A shard that a ticket fills or reads.
struct claim {
    struct chunk *chunk;
    struct shard *shard;
    bool from_disk;
};

struct ticket {
    LIST_ENTRY(ticket) session_link;
    TAILQ_ENTRY(ticket) state_link;
    struct session *session;
    uint64_t id;
    enum message_type type;
    enum ticket_state state;
    enum obstacle obstacle;
    uint64_t started_ns;
    uint64_t deadline_ns;
    uint64_t patient_until_ns; // with other clients, for room or a shard; 0 once it has passed
    uint64_t claimed_pages;
    struct buffer body;   // a copy of the request, which begins with a fetch_request
    struct buffer chunks; // of struct chunk *, pinned: one for each run
    struct buffer claims;
    struct buffer reply;
    struct pull *pull;                 // of a waiting fetch that has turned to the peers
    uint8_t pulled_runs[MAX_RUNS / 8]; // a bit for each run that it lacked then
};

struct tickets {
    TAILQ_HEAD(, ticket) in_state[TICKET_STATES];
    uint32_t count;
    uint64_t overdue_pages;
    uint64_t next_deadline_ns; // none is due before this
    bool reads_finished;       // since READING tickets were last looked at
};

void tickets_open(struct tickets *tickets);

// Moves waiting tickets on, and ends those that are due. Returns when the next may be.
uint64_t tickets_advance(struct store *store, uint64_t now_ns);
void tickets_silence(struct store *store, struct session *session);
void tickets_forget(struct store *store, struct session *session);

bool handle_reserve(struct store *store, struct session *session, struct message *message);
bool handle_publish(struct store *store, struct session *session, struct message *message);
bool handle_fetch(struct store *store, struct session *session, struct message *message);
bool handle_release(struct store *store, struct session *session, struct message *message);

// ---- Between tickets.c, reserve.c and fetch.c ----

// Queues a ticket for a request that has been checked. False if its id is in use.
bool ticket_start(struct store *store, struct session *session, const struct message *request);
struct ticket *ticket_find(const struct session *session, uint64_t id);

// False for lack of memory, and then they change nothing.
bool ticket_pin(struct store *store, struct ticket *ticket, struct chunk *chunk);
bool ticket_claim(struct ticket *ticket, struct claim claim);

// Ends a ticket, and kills what it did not publish.
void ticket_end(struct store *store, struct ticket *ticket);

// Whether a reserve may be admitted. KVF_PENDING says that another ticket must go first.
kvf_status reserve_check(const struct store *store, const struct ticket *ticket);

// These take all the room that the ticket needs, and fill its reply. After any other status than
// KVF_OK the caller undoes the claims and pins; KVF_PENDING says that room was lacking.
kvf_status reserve_admit(struct store *store, struct ticket *ticket);
kvf_status fetch_admit(struct store *store, struct ticket *ticket);

// KVF_PENDING while a shard is being read, KVF_MISS if one was lost.
kvf_status fetch_progress(const struct ticket *ticket);
void fetch_count_hits(struct store *store, const struct ticket *ticket);

#endif
