// The cluster as /metrics and `stat` show it.
#include "kvstore/peers/state.h"

static bool is_registered(const struct cluster *cluster)
{
    return cluster->membership && cluster->etcd->is_connected(cluster->membership);
}

void cluster_metrics(struct store *store, struct buffer *out)
{
    const struct cluster *cluster = store->cluster;
    metrics_declare(out, "peer_up", "gauge", "1 while the link to a peer is up.");
    const struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        if (!peer->is_alias && !peer->has_left) {
            metrics_sample(out, "peer_up", "address", peer->address, peer->is_up);
        }
    }
    metrics_declare(out, "directory_hints", "gauge", "This node's share of the directory.");
    metrics_sample(out, "directory_hints", NULL, NULL, cluster->directory.hint_count);
    if (cluster->membership) {
        metrics_declare(out, "etcd_up", "gauge", "1 while this node is registered in etcd.");
        metrics_sample(out, "etcd_up", NULL, NULL, is_registered(cluster));
    }
}

static json_t *tiers_json(const uint64_t *bytes)
{
    return json_pack("{sI sI}", "ram", (json_int_t)bytes[TIER_RAM], "disk",
                     (json_int_t)bytes[TIER_DISK]);
}

// A peer's own words may be any bytes, and JSON takes only UTF-8.
static json_t *text_json(const char *text)
{
    json_t *string = json_string(text);
    return string ? string : json_string("(not UTF-8)");
}

static json_t *peer_json(const struct peer *peer)
{
    const struct peer_status *status = &peer->status;
    return json_pack("{so sb so sb sI so so}", "address", text_json(peer->address), "up",
                     peer->is_up, peer->is_up ? "lane" : "error", text_json(peer->remark), "spare",
                     status->is_spare != 0, "chunks", (json_int_t)status->chunk_count, "used_bytes",
                     tiers_json(status->used_bytes), "capacity_bytes",
                     tiers_json(status->capacity_bytes));
}

json_t *cluster_json(struct store *store)
{
    const struct cluster *cluster = store->cluster;
    json_t *peers = json_array();
    json_int_t up_count = 0;
    const struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        up_count += peer->is_up;
        if (!peer->is_alias && !peer->has_left) {
            json_array_insert_new(peers, 0, peer_json(peer));
        }
    }
    return json_pack("{so sI sI so* so}", "address",
                     text_json(transport_address(cluster->transport)), "peers_up", up_count,
                     "directory_hints", (json_int_t)cluster->directory.hint_count, "etcd_up",
                     cluster->membership ? json_boolean(is_registered(cluster)) : NULL, "peers",
                     peers);
}
