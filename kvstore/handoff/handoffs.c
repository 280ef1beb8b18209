#include <stdio.h>
#include <unistd.h>

#include "base/digest.h"
#include "kvstore/handoff/sides.h"
#include "kvstore/peers/cluster.h"

// A node with no address still needs a name, by which a take can tell that it means another.
static void name_lone_node(char *name, const char *socket_path)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    struct hasher hasher = hasher_start("kvferry node");
    hasher_add_text(&hasher, host);
    hasher_add_text(&hasher, socket_path);
    kvf_digest digest = hasher_finish(&hasher);
    snprintf(name, KVF_NODE_BYTES, "local-%.12s:0", digest_to_hex(&digest).text);
}

void handoffs_open(struct store *store, const struct store_config *config)
{
    struct handoffs *handoffs = &store->handoffs;
    handoffs->giving.size_bytes = config->handoff_bytes;
    handoffs->taking.size_bytes = config->handoff_bytes;
    TAILQ_INIT(&handoffs->giving.waiting);
    TAILQ_INIT(&handoffs->taking.waiting);
    if (store->cluster) {
        snprintf(handoffs->node, sizeof handoffs->node, "%s", cluster_address(store));
    } else {
        name_lone_node(handoffs->node, config->socket_path);
    }
}

void handoffs_close(struct store *store)
{
    leases_close(store);
}

uint64_t handoffs_advance(struct store *store, uint64_t now_ns)
{
    store->handoffs.has_work = false;
    uint64_t leases_ns = leases_advance(store, now_ns);
    uint64_t takes_ns = takes_advance(store, now_ns);
    return store->handoffs.has_work ? now_ns : MIN(leases_ns, takes_ns);
}

void handoffs_forget(struct store *store, const struct session *session)
{
    takes_forget(store, session);
    leases_forget(store, session);
}

bool handle_abandon(struct store *store, struct session *session, struct message *message)
{
    takes_abandon(store, session, message->frame.id);
    leases_abandon(store, session, message->frame.id);
    return true;
}
