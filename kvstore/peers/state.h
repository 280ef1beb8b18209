// What a cluster is made of, for the files of this folder.
//
// Each pair of nodes has two links. We ask over the one that we made to a *peer*, and answer over
// the one that a *guest* made to us.
#ifndef KVFERRY_KVSTORE_PEERS_STATE_H
#define KVFERRY_KVSTORE_PEERS_STATE_H

#include <string.h>

#include "base/digest.h"
#include "kvstore/peers/cluster.h"
#include "kvstore/peers/etcd.h"
#include "kvstore/peers/hint_table.h"
#include "transport/transport.h"

enum {
    REMARK_BYTES = 256,
    PULL_COUNT_PLACES = 1 << 16,
};

struct peer;

// A request that a peer has yet to answer.
struct call {
    TAILQ_ENTRY(call) link;
    struct peer *peer;
    uint64_t id;

    // Called once, with NULL if the link went down. It is NULL itself once nobody waits any more.
    void (*on_reply)(struct store *store, const struct call *call, struct message *reply);
    void *owner;
    uint32_t detail; // the owner's
    bool is_late;
};

struct peer {
    LIST_ENTRY(peer) link;
    char address[TRANSPORT_ADDRESS_BYTES];
    char advertised[TRANSPORT_ADDRESS_BYTES]; // what it calls itself
    char remark[REMARK_BYTES];                // its lane, or why it is down
    bool is_listed;                           // by --peers or etcd; any other has come as a guest
    bool is_up;
    bool is_alias;   // of this node, or of a peer that we reach under another address
    bool has_left;   // neither listed nor a guest any more, and kept only for purges to name
    link_id link_id; // 0 between tries
    uint64_t node_id;
    struct peer_status status;

    uint64_t remembered_ns; // until then it is kept, even if it has left
    uint64_t retry_ns;
    uint32_t pause_ms; // before the next try; it doubles until the peer is of use
    bool has_stalled;  // or failed a read, so that only a read shows that it works again

    struct buffer output;
    struct buffer hints; // not sent yet
    uint64_t rules_sent; // our purges' generation when it was last told of them
    TAILQ_HEAD(, call) calls;
    uint32_t late_count; // of calls that timed out; until they are answered it is not asked
    uint32_t read_count;
    uint64_t heard_ns; // when it last answered, or was first asked
    uint64_t read_ns;  // likewise for reads
};

struct guest {
    struct session session;
    LIST_ENTRY(guest) link;
    link_id link_id;
    uint64_t node_id;
    bool has_hints;
    char address[TRANSPORT_ADDRESS_BYTES];
};

struct cluster {
    struct transport *transport;
    uint64_t node_id;
    uint64_t timeout_ns; // of a lookup
    uint64_t stall_ns;
    uint64_t last_call_id;
    bool has_work; // since cluster_receive
    const struct etcd_ops *etcd;
    struct membership *membership;

    LIST_HEAD(, peer) peers;
    LIST_HEAD(, guest) guests;
    struct peer_status status; // as the guests know it
    uint64_t status_ns;

    struct hint_table directory;
    uint32_t next_rehomed; // the chunk at which to go on after a change of members; or 0

    LIST_HEAD(, search) searches;
    LIST_HEAD(, lookup) lookups;
    LIST_HEAD(, pull) pulls;
    LIST_HEAD(, part) parts;
    LIST_HEAD(, purge) purges;
    uint64_t rules_due_ns; // before this, new rules go to a peer only ahead of a fetch
    uint32_t pull_counts[PULL_COUNT_PLACES];

    uint32_t offer_count;
    uint64_t offered_up_to_pages; // of store->original_pages
    uint64_t offer_again_ns;
};

// How long a peer is given for work that may take a while. It is dropped after twice that.
static inline uint64_t patience_ns(const struct cluster *cluster)
{
    return cluster->stall_ns / 2;
}

// Sends whole frames, in as few messages as they fit in, and empties the buffer.
void send_frames(struct transport *transport, link_id link, struct buffer *frames);

// ---- peers.c ----

// Makes these the listed peers. `addresses` are parted by ','.
kvf_status peers_list(struct cluster *cluster, const char *addresses);

// A guest has come, so its address is a peer's, and worth trying now.
void peers_notice(struct cluster *cluster, const struct guest *guest);
struct peer *peer_on_link(const struct cluster *cluster, link_id link);

// The peer of that id, if it is up and has no late answer.
struct peer *peer_to_ask(const struct cluster *cluster, uint64_t node_id);

// By rendezvous hashing. NULL is this node; with `among_spares`, none.
struct peer *peer_for_anchor(const struct cluster *cluster, uint16_t anchor, bool among_spares);

// Queues a request. NULL for lack of memory.
struct call *peer_call(struct store *store, struct peer *peer, enum message_type type,
                       const struct buffer *body, struct call call);

// Nobody waits for this owner's calls any more. `are_late` says that this is their peers' fault.
void peers_give_up(struct cluster *cluster, const void *owner, bool are_late);

void peer_came_up(struct store *store, struct peer *peer, const struct transport_event *event);
bool peer_handle(struct store *store, struct peer *peer, struct message *message);
void peer_went_down(struct store *store, struct peer *peer, const char *why);
void peer_drop(struct store *store, struct peer *peer, const char *why);

// Connects, drops those that have stalled, and sends. Returns when to do so again.
uint64_t peers_advance(struct store *store, uint64_t now_ns);
void peers_close(struct store *store);

// ---- guests.c ----

void guest_begin(struct store *store, const struct transport_event *event);
struct guest *guest_on_link(const struct cluster *cluster, link_id link);
bool guest_handle(struct store *store, struct guest *guest, struct message *message);
void guest_end(struct store *store, struct guest *guest);
uint64_t guests_advance(struct store *store, uint64_t now_ns);

// ---- hints.c ----

void hints_flush(struct peer *peer);

// Goes on moving hints to their new homes. Returns whether any are left.
bool hints_rehome(struct store *store);

// ---- search.c ----

struct sought {
    uint64_t key;
    uint16_t anchor;
    uint16_t covered[MAX_HOLDERS];
    uint64_t holders[MAX_HOLDERS]; // peers that may be asked; 0 past the last
};

// Where some keys are. Its owner fills in the first part, and frees the buffers.
struct search {
    struct buffer keys; // struct sought
    bool wants_tails;
    uint64_t deadline_ns;
    void (*on_done)(struct store *store, struct search *search); // from cluster_receive

    struct buffer tails; // struct tail_place
    LIST_ENTRY(search) link;
    uint32_t call_count;
    bool is_going;
};

void search_start(struct store *store, struct search *search);
void search_end(struct cluster *cluster, struct search *search);
void searches_finish(struct store *store, uint64_t now_ns);
uint64_t searches_deadline(const struct cluster *cluster);

// ---- lookups.c ----

void lookups_forget(struct store *store, const struct session *session);

// ---- pull.c and part.c ----

// Some runs that one peer is to supply.
struct part_params {
    struct peer *peer;
    const struct shard_run *runs;
    struct fetch_request common;
    uint64_t generation;
    bool brings_copies;
    struct pull *pull;
};

bool part_start(struct store *store, const struct part_params *params);
void parts_advance(struct store *store);
void part_read_ended(struct store *store, const struct transport_event *event);

// The transport has been closed.
void parts_close(struct store *store);
void pull_part_ended(struct store *store, struct pull *pull, uint64_t node_id, bool succeeded);

bool pull_take_offer(struct store *store, struct guest *guest, struct message *message);
bool pull_for_claimer(struct store *store, const struct peer *peer, const struct shard_run *runs,
                      uint32_t run_count, struct session *claimer, pull_callback *on_pulled);
void pulls_forget(struct store *store, const struct session *session);

// ---- offers.c ----

void offers_advance(struct store *store, uint64_t now_ns);

// ---- purges.c ----

// Passes on the cluster's rules, if the peer may lack any.
void purges_share(struct store *store, struct peer *peer);

// Likewise, once the node that began a purge has had its time. Returns when to call it again.
uint64_t purges_pass_on(struct store *store, struct peer *peer, uint64_t now_ns);
bool purges_take(struct store *store, struct guest *guest, struct message *message);
void purges_finish(struct store *store, uint64_t now_ns);
uint64_t purges_deadline(const struct cluster *cluster);
void purges_forget(struct store *store, const struct session *session);

#endif
