// What the files of the transport share. Only its thread touches what the lock does not guard.
#ifndef KVFERRY_TRANSPORT_STATE_H
#define KVFERRY_TRANSPORT_STATE_H

#include <pthread.h>
#include <sys/queue.h>

#include <event2/buffer.h>
#include <event2/event.h>

#include "base/buffer.h"
#include "transport/handshake.h"
#include "transport/rails.h"

enum {
    REASON_BYTES = 512,
    REMEMBERED_REFUSALS = 256,
};

// An event on its way to the owner.
struct notice {
    STAILQ_ENTRY(notice) entry;
    struct transport_event event;
    uint64_t room[]; // for what the event points to
};

struct read {
    struct notice *ended; // made in advance, so that a read can always end
    STAILQ_ENTRY(read) entry;
    size_t slices_in_flight;
    size_t next_piece; // what has been handed to a channel is cut off the front of its piece
    size_t piece_count;
    struct transport_piece pieces[];
};

STAILQ_HEAD(read_queue, read);

enum link_stage {
    LINK_DIALLING,
    LINK_AWAITS_HELLO,
    LINK_AWAITS_PROOF,
    LINK_AWAITS_OFFER,
    LINK_AWAITS_READY,
    LINK_UP,
};

struct link {
    struct transport *transport;
    link_id id;
    bool is_incoming;
    struct address_text name; // the address that was called, or the host that calls

    // Under the lock.
    LIST_ENTRY(link) known_entry;
    struct evbuffer *output;
    struct read_queue submitted;
    const char *doom; // why the link is to go down
    bool takes_messages;

    int fd; // fixed while the link takes messages
    TAILQ_ENTRY(link) tended_entry;
    bool is_tended;
    enum link_stage stage;
    struct event *readable;
    struct event *writable;
    struct event *too_late;
    struct resolved *resolved; // while it is dialling
    size_t next_address;
    struct handshake handshake;
    uint16_t version;
    struct buffer input;
    struct bulk *bulk; // NULL before the handshake has ended, and on a link to this node itself
    struct read_queue reads;

    // A failed link is taken down by the loop, and not under its caller's feet.
    bool has_failed;
    kvf_status read_status;
    struct notice *down; // made in advance
};

struct transport {
    // Fixed once the thread runs.
    struct hello hello; // but for each link's nonce
    char *key_file;
    uint8_t *memory;
    uint64_t memory_bytes;
    pthread_t thread;
    int owner_wakeup_fd;
    int wakeup_fd;
    int listener_fd;
    bool has_thread;

    pthread_mutex_t lock;
    LIST_HEAD(, link) known;
    STAILQ_HEAD(, notice) notices;
    uint64_t undelivered_bytes;
    link_id last_link_id;
    bool is_closing;

    struct notice *delivered; // the owner's

    struct rails rails;
    struct cluster_keys keys;
    bool key_file_is_bad;
    bool has_stopped;
    struct event_base *events;
    struct event *woken;
    struct event *knocked;
    struct event *pause_over;
    TAILQ_HEAD(, link) tended; // oldest first
    struct {
        uint64_t name_hash;
        uint64_t reason_hash;
    } refusals[REMEMBERED_REFUSALS];
    size_t refusal_count;
};

static inline bool lies_within(uint64_t offset, uint64_t size_bytes, uint64_t memory_bytes)
{
    return offset <= memory_bytes && size_bytes <= memory_bytes - offset;
}

// ---- notices.c: any thread, without the lock ----

struct notice *notice_new(enum transport_event_kind kind, link_id link, size_t room_bytes);
void notice_post(struct transport *transport, struct notice *notice);
kvf_status notice_post_message(struct link *link, const void *message, size_t message_bytes);

// Frees the read.
void read_end(struct transport *transport, struct read *read, kvf_status status);

// ---- link.c ----

// Any thread. The link is known at once, and belongs to the transport's thread. 0 is no memory.
link_id link_add(struct transport *transport, const char *name, int accepted_fd);

// Any thread, with the lock. A link that cannot take the bytes is doomed.
void link_write_locked(struct link *link, const void *head, size_t head_bytes, const void *body,
                       size_t body_bytes);

void link_launch(struct link *link);
void link_write(struct link *link, const void *bytes, size_t size_bytes);
void link_send_frame(struct link *link, enum frame_type type, const void *body, size_t body_bytes);

// Watches `fd`, which has just been connected, and begins the handshake.
kvf_status link_begin(struct link *link);

// With kvf_last_error as the reason, unless the status is KVF_OK or the link has failed already.
void link_check(struct link *link, kvf_status status);

// Ends its reads, tells the owner and frees it.
void link_take_down(struct link *link);

// ---- dial.c ----

kvf_status dial_start(struct link *link);

// ---- conversation.c ----

kvf_status conversation_begin(struct link *link);

// Takes what the socket has, and acts on it.
kvf_status conversation_continue(struct link *link);

// ---- loop.c ----

kvf_status loop_start(struct transport *transport);
void loop_stop(struct transport *transport);

#endif
