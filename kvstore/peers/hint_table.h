// This node's share of the cluster's directory: which nodes say that they hold which keys.
#ifndef KVFERRY_KVSTORE_PEERS_HINT_TABLE_H
#define KVFERRY_KVSTORE_PEERS_HINT_TABLE_H

#include "base/buffer.h"
#include "kvstore/core/arena.h"
#include "kvstore/peers/messages.h"

struct hint_table {
    struct arena entries;
    uint32_t *buckets;
    uint32_t bucket_count; // a power of two
    uint64_t hint_count;
};

// Close it whatever is returned.
kvf_status hint_table_open(struct hint_table *table);
void hint_table_close(struct hint_table *table);

// Adds, changes or withdraws a node's hint. A full table passes over new ones.
void hint_table_put(struct hint_table *table, uint64_t node_id, const struct hint *hint);
void hint_table_forget(struct hint_table *table, uint64_t node_id);

// Appends the locations of the keys, but for those at the node that asks.
void hint_table_locate(const struct hint_table *table, uint64_t asker_id,
                       const struct locate_request *request, const uint64_t *keys,
                       struct buffer *locations);

#endif
