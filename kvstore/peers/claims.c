// A hand-off's dealings with the node that it names. The name comes from a request's body, so it
// only ever picks one of the peers: nothing is dialled for it.
#include "base/clock.h"
#include "base/status.h"
#include "kvstore/peers/state.h"

static bool is_named(const struct peer *peer, const char *node)
{
    return strcmp(peer->advertised, node) == 0 || strcmp(peer->address, node) == 0;
}

static kvf_status find_peer(const struct store *store, const char *node, struct peer **found)
{
    bool is_known = false;
    for (struct peer *peer = store->cluster ? LIST_FIRST(&store->cluster->peers) : NULL; peer;
         peer = LIST_NEXT(peer, link)) {
        if (is_named(peer, node) && peer->is_up) {
            *found = peer;
            return KVF_OK;
        }
        is_known |= is_named(peer, node);
    }
    return FAIL(KVF_UNAVAILABLE, "the node '%.80s' is %s", node,
                is_known ? "down" : "no member of this store's cluster");
}

static void on_claimed(struct store *store, const struct call *call, struct message *reply)
{
    (void)store;
    if (!reply) {
        session_refuse(call->owner, MESSAGE_CLAIM, 0,
                       FAIL(KVF_UNAVAILABLE, "the node %s went down", call->peer->address));
    } else if (reply->frame.status != KVF_OK) {
        const char *why = message_take_text(reply);
        session_refuse(call->owner, MESSAGE_CLAIM, 0,
                       FAIL(reply->frame.status, "%s", why ? why : ""));
    } else {
        session_reply(call->owner, MESSAGE_CLAIM, 0, reply->rest, reply->rest_bytes);
    }
}

kvf_status cluster_claim(struct store *store, const char *node, struct claim_request request,
                         struct session *claimer)
{
    struct peer *peer = NULL;
    TRY(find_peer(store, node, &peer));
    request.wait_ms = (uint32_t)MAX(patience_ns(store->cluster) / 2 / NS_PER_MS, 1);
    struct buffer body = {.data = &request, .size = sizeof request};
    struct call call = {.on_reply = on_claimed, .owner = claimer};
    return peer_call(store, peer, MESSAGE_CLAIM, &body, call) ? KVF_OK : FAIL_NO_MEMORY();
}

kvf_status cluster_pull(struct store *store, const char *node, const struct shard_run *runs,
                        uint32_t run_count, struct session *claimer, pull_callback *on_pulled)
{
    struct peer *peer = NULL;
    TRY(find_peer(store, node, &peer));
    if (peer->late_count > 0) {
        return KVF_PENDING;
    }
    return pull_for_claimer(store, peer, runs, run_count, claimer, on_pulled) ? KVF_OK
                                                                              : FAIL_NO_MEMORY();
}

void cluster_unlease(struct store *store, const char *node, uint64_t id)
{
    struct peer *peer = NULL;
    if (find_peer(store, node, &peer) == KVF_OK) {
        wire_put(&peer->output, MESSAGE_UNLEASE, 0, &id, sizeof id);
    }
}

void cluster_forget_claimer(struct store *store, const struct session *claimer)
{
    if (store->cluster) {
        peers_give_up(store->cluster, claimer, false);
        pulls_forget(store, claimer);
    }
}
