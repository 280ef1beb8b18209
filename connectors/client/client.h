// A client, from the inside.
//
// Callers, the link's thread, the pinner and the movers' threads all meet here, under one lock.
// Nobody holds it while copying, hashing, calling CUDA, logging or waiting for the socket.
#ifndef KVFERRY_CONNECTORS_CLIENT_CLIENT_H
#define KVFERRY_CONNECTORS_CLIENT_CLIENT_H

#include <pthread.h>
#include <sys/queue.h>

#include "connectors/client/mapping.h"
#include "kvstore/config.h"
#include "kvstore/wire.h"

enum {
    DEFAULT_LOOKUP_TIMEOUT_MS = 250
};

// The steps of one direction that have a ticket in the store.
struct window {
    TAILQ_HEAD(, kvf_op) asking; // operations that have more steps to ask for
    uint32_t step_count;
    uint64_t moved_bytes;
    uint64_t pinned_bytes;
};

struct complaint {
    char text[256];
};

struct kvf_client {
    // Fixed at the start.
    struct sockaddr_un address;
    uint32_t flags;
    uint32_t host_threads;
    uint64_t staging_bytes;
    char **store_arguments; // which `store_config` points into
    struct store_config store_config;
    int wakeup_fd;
    pthread_t link_thread;
    bool has_link_thread;

    // The link's own.
    struct server *hosted;
    struct buffer input;

    pthread_mutex_t registration; // guards the list of movers; taken before `lock`
    LIST_HEAD(, mover) movers;

    pthread_mutex_t lock;   // guards all below
    pthread_cond_t changed; // a call, an operation, the connection or the pinning has moved on
    bool closing;
    bool connected;
    int socket_fd;
    struct buffer output;
    bool awaits_writable;     // the link's thread knows that there is output left
    uint64_t link_wakes_ns;   // when its wait ends at the latest
    uint64_t silent_since_ns; // when a lookup timed out, if nothing has been heard since; or 0
    uint64_t last_id;
    LIST_HEAD(, call) calls;
    LIST_HEAD(, kvf_handoff) handoffs;
    struct mapping mapping;
    uint64_t purge_mark;        // the highest generation seen on any store's board
    TAILQ_HEAD(, kvf_op) ops;   // those not yet released, oldest first
    TAILQ_HEAD(, step) awaited; // steps for which a reply is due
    struct window windows[KV_DIRECTIONS];
    struct complaint complaint; // for the link's thread to log
    uint64_t next_complaint_ns; // so that a lasting trouble does not fill the log
    struct buffer changes;      // chunk_changes, of which the first `taken_changes` are done with
    size_t taken_changes;
    bool has_lost_changes;
};

// ---- client.c ----

// Brings `purge_mark` up to date. It needs the lock.
void client_note_purges(kvf_client *client);

// ---- link.c ----

// Tries to connect, or to host the store, and then leaves both to a thread.
kvf_status link_start(kvf_client *client);
void link_stop(kvf_client *client);

// These need the lock.

// KVF_OK, or why no request should be sent now.
kvf_status link_status(const kvf_client *client);

// Sends what has been added to `output`, without waiting.
void link_send(kvf_client *client);

// Has the link's thread look at the operations' deadlines by this time.
void link_wake_by(kvf_client *client, uint64_t deadline_ns);

// ---- call.c ----

// Sends a request and waits for the body of its reply. It takes the lock.
kvf_status client_call(kvf_client *client, enum message_type type, const struct buffer *request,
                       uint64_t deadline_ns, struct buffer *reply);

// Sends a message that has no reply. It takes the lock.
void client_tell(kvf_client *client, enum message_type type, const void *body, size_t body_bytes);

// These need the lock.
void calls_take_reply(kvf_client *client, const struct message *reply);
void calls_fail(kvf_client *client);

// ---- handoffs.c; these need the lock ----

void handoffs_take_news(kvf_client *client, struct message *reply);
void handoffs_fail(kvf_client *client);

// ---- changes.c; these need the lock ----

void changes_take_notice(kvf_client *client, const struct message *notice);
void changes_lose(kvf_client *client);

#endif
