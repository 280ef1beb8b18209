// The members' keys in etcd, and this node's lease. Failures are as gateway.h lists them.
#ifndef KVFERRY_KVSTORE_PEERS_ETCD_REGISTRY_H
#define KVFERRY_KVSTORE_PEERS_ETCD_REGISTRY_H

#include "kvstore/peers/etcd/gateway.h"
#include "kvstore/peers/etcd/roster.h"

struct registry {
    const struct etcd_settings *settings;
    struct gateway *gateway;
    int64_t lease; // 0 for none
    struct roster roster;

    // Until then a member that etcd lacks is kept: it may be about to register again.
    uint64_t grace_end_ns;
    bool has_met_stray_key;
};

// Writes our key, under the lease that we have if that still lives.
kvf_status registry_enter(struct registry *registry);

// KVF_MISS if the lease has expired.
kvf_status registry_renew(struct registry *registry);
kvf_status registry_leave(struct registry *registry);

// Reads all members into the roster, and begins to watch them. If some were known before, the
// grace starts.
kvf_status registry_watch(struct registry *registry, uint32_t grace_ms, uint32_t timeout_ms);

// Applies the watch's next message. KVF_PENDING at the deadline. KVF_MISS if our own key has gone,
// and then the roster has lost nothing by that message.
kvf_status registry_follow(struct registry *registry, uint64_t deadline_ns);

#endif
