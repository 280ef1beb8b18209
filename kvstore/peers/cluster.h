// The other nodes as one more tier: all that the store's core knows of them.
//
// It runs on the store's thread. `store->cluster` is NULL on a node that is in no cluster, and
// then only the calls that say so may be made.
#ifndef KVFERRY_KVSTORE_PEERS_CLUSTER_H
#define KVFERRY_KVSTORE_PEERS_CLUSTER_H

#include <jansson.h>

#include "kvstore/core/store.h"
#include "kvstore/peers/messages.h"

// These four may be called on any node. Without --listen, opening does nothing.
kvf_status cluster_open(struct store *store, const struct store_config *config, int wakeup_fd);
void cluster_close(struct store *store);

// Takes in what the peers have sent, before the tickets move on.
void cluster_receive(struct store *store, uint64_t now_ns);

// Sends what there is to send, after that. Returns when the cluster next needs a look.
uint64_t cluster_send(struct store *store, uint64_t now_ns);

// A client hears no more.
void cluster_forget_session(struct store *store, const struct session *session);

// The groups that a chunk has whole have changed.
void cluster_advertise(struct store *store, struct chunk *chunk);

// A chunk failed its checksum here, so whoever else holds it should check theirs.
void cluster_suspect(struct store *store, const kvf_digest *key);

// ---- Lookups ----

// What the peers hold of a lookup's keys, from its key `first_key` on.
struct peer_states {
    uint32_t first_key;
    uint32_t key_count;
    const uint16_t *covered;
    const struct buffer *tails; // struct tail_place, counted from `first_key`
};

// Asks the directory, and then calls lookup_answer by the peers' timeout. False if it did not.
bool cluster_look_up(struct store *store, struct session *session, const struct message *lookup,
                     uint32_t first_key);

// ---- Fetches ----

// Starts bringing what a waiting fetch lacks into RAM, unless it has been tried. Its chunks are
// then held until pull_leave.
bool pull_start(struct store *store, struct ticket *ticket);
bool pull_is_going(const struct pull *pull);

// Sets ticket->pull to NULL. What is on its way still arrives.
void pull_leave(struct store *store, struct ticket *ticket);

// Answers a peer's fetch, which has been granted.
void cluster_grant(struct store *store, struct ticket *ticket);

// ---- Hand-offs; these may be called on any node ----

// Asks the peer of that name. The claimer gets one MESSAGE_CLAIM, unless this fails.
kvf_status cluster_claim(struct store *store, const char *node, struct claim_request request,
                         struct session *claimer);

// `token_count` is of the chunks that came, and that we did not have.
typedef void pull_callback(struct store *store, struct session *claimer, uint32_t token_count);

// Brings runs from that peer. After KVF_OK the callback is called once, perhaps already.
// KVF_PENDING says that the peer is behind with its answers.
kvf_status cluster_pull(struct store *store, const char *node, const struct shard_run *runs,
                        uint32_t run_count, struct session *claimer, pull_callback *on_pulled);
void cluster_unlease(struct store *store, const char *node, uint64_t id);

// It hears no more of its claims and pulls.
void cluster_forget_claimer(struct store *store, const struct session *claimer);

// ---- Purges and reports ----

const char *cluster_address(const struct store *store);

// Sends a rule that has been applied here to every peer, and answers the client when all of them,
// and our drives, have it or are too late. `count` is of the chunks that were killed here.
void cluster_purge(struct store *store, struct session *session, uint64_t id,
                   const struct purge_rule *rule, uint64_t count);

void cluster_metrics(struct store *store, struct buffer *out);
json_t *cluster_json(struct store *store);

#endif
