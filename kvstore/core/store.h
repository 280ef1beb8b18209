// The store without its socket: it takes messages, and leaves replies in each session's output.
// One thread owns all of it. Only the drives have threads of their own.
#ifndef KVFERRY_KVSTORE_CORE_STORE_H
#define KVFERRY_KVSTORE_CORE_STORE_H

#include "base/metrics.h"
#include "kvstore/config.h"
#include "kvstore/core/holds.h"
#include "kvstore/core/index.h"
#include "kvstore/core/pool.h"
#include "kvstore/core/prefetches.h"
#include "kvstore/core/purge_rules.h"
#include "kvstore/core/tickets.h"
#include "kvstore/core/watchers.h"
#include "kvstore/disk/tier.h"
#include "kvstore/eviction/policy.h"
#include "kvstore/handoff/handoffs.h"
#include "kvstore/wire.h"

enum miss_reason {
    MISS_ABSENT,
    MISS_INCOMPLETE,
    MISS_EVICTED,
    MISS_CORRUPT,
    MISS_DISK_ERROR,
    MISS_NO_ROOM,
    MISS_TIMEOUT,
    MISS_PEER,
    MISS_REASONS,
};

enum drop_reason {
    DROP_NO_ROOM,
    DROP_PURGED,
    DROP_TIMEOUT,
    DROP_ABANDONED,
    DROP_REASONS
};

enum timed_operation {
    TIMED_LOOKUP,
    TIMED_FETCH_RAM,
    TIMED_FETCH_DISK,
    TIMED_FETCH_PEER,
    TIMED_LOAD,
    TIMED_STORE,
    TIMED_DISK_READ,
    TIMED_DISK_WRITE,
    TIMED_COMMIT,
    TIMED_OPERATIONS,
};

// Hits are counted by tier, and then for the peers.
enum {
    SOURCE_PEER = TIERS,
    SOURCES
};

// report.c says what each one means.
struct counters {
    uint64_t lookups;
    uint64_t lookup_tokens;
    uint64_t matched_tokens;
    uint64_t hits[SOURCES];
    uint64_t hit_tokens[SOURCES];
    uint64_t read_bytes[TIERS];
    uint64_t written_bytes[TIERS];
    uint64_t evictions[TIERS];
    uint64_t misses[MISS_REASONS];
    uint64_t dropped_stores[DROP_REASONS];
    uint64_t unwritten_chunks;
    uint64_t declined_chunks;
    uint64_t prefetched_bytes;
    uint64_t compression_saved_bytes;
    uint64_t checksum_failures;
    uint64_t disk_errors;
    uint64_t purged_chunks;
    uint64_t protocol_errors;
    uint64_t peer_read_bytes;
    uint64_t peer_requests;
    uint64_t peer_timeouts;
    uint64_t peer_drops;
    uint64_t peer_offered_chunks;
    uint64_t ended_leases[LEASE_ENDS];
    uint64_t handoff_tokens;
    struct histogram durations[TIMED_OPERATIONS];
};

enum session_kind {
    SESSION_CLIENT,
    SESSION_GUEST,      // another node
    SESSION_OWN,        // the store acts as its own client
    SESSION_COPIER,     // likewise, to bring in what another node keeps
    SESSION_PREFETCHER, // likewise
};

// One client, as the core sees it. Only a SESSION_CLIENT needs store_begin_session.
struct session {
    enum session_kind kind;
    struct buffer output;
    void (*on_output)(struct session *session); // there is something new to send; may be NULL
    int passed_fd;                              // to go with the output, or -1; not owned
    bool greeted;
    bool has_pool;
    bool watches;
    LIST_ENTRY(session) watcher_link;
    LIST_HEAD(, ticket) tickets;
    uint32_t ticket_count;
    uint64_t patience_ns;       // of its tickets with other clients; 0 for the usual
    uint64_t overdue_pages;     // still claimed by tickets past their deadline
    uint64_t seen_write_errors; // by its last flush
};

struct store {
    uint64_t epoch;
    uint64_t started_ns;
    uint64_t compresses;     // as in the config
    uint64_t original_pages; // ever stored, copies apart
    uint32_t session_count;
    uint32_t engine_count; // the clients that have the pool
    bool has_unused_spaces;
    struct pool pool;
    struct index index;
    struct catalog catalog;
    struct reuse reuse;
    struct policy policies[TIERS];
    struct quotas quotas;
    uint64_t party_pages[TIERS][MAX_LIST_ITEMS + 1];
    struct purge_rules purges;
    struct tickets tickets;
    struct holds holds;
    struct handoffs handoffs;
    struct watchers watchers;
    struct disk_tier disk;
    struct rate peer_rate;
    struct prefetches *prefetches; // NULL before the first
    struct cluster *cluster;       // or NULL
    struct counters counters;
};

struct occupancy {
    uint64_t capacity_bytes[TIERS];
    uint64_t used_bytes[TIERS];
    uint64_t chunks;
};

// The drives signal the eventfd `wakeup_fd` when store_advance has work.
kvf_status store_open(const struct store_config *config, int wakeup_fd, struct store **store);
void store_close(struct store *store);

struct occupancy store_occupancy(const struct store *store);

void store_begin_session(struct store *store, struct session *session);

// False, with kvf_last_error set, for a message that no sound client sends.
bool store_handle(struct store *store, struct session *session, struct message *message);

// The client hears no more, but may still touch the memory of the tickets that it was granted.
void store_silence_session(struct store *store, struct session *session);

// The client can touch the pool no more.
void store_end_session(struct store *store, struct session *session);

// Call after any event. Returns when to call it again if there is none.
uint64_t store_advance(struct store *store);

// For the handlers: a reply with a body, and one that failed with kvf_last_error as its text.
void session_reply(struct session *session, enum message_type type, uint64_t id, const void *body,
                   size_t body_bytes);
void session_refuse(struct session *session, enum message_type type, uint64_t id,
                    kvf_status status);

// The handlers that have files of their own. They return false for a malformed message.
bool handle_lookup(struct store *store, struct session *session, struct message *message);
bool handle_outcome(struct store *store, struct session *session, struct message *message);
bool handle_purge(struct store *store, struct session *session, struct message *message);

struct peer_states;

// `peers` may be NULL.
void lookup_answer(struct store *store, struct session *session, uint64_t id,
                   const struct lookup_request *request, const struct peer_states *peers,
                   uint64_t started_ns);

// Adopts the rules, and kills every chunk that they select.
kvf_status purge_apply(struct store *store, const struct purge_rule *rules, size_t rule_count,
                       uint64_t *chunk_count);

#endif
