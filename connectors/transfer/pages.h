// A rank's registered pages. Immutable, so transfers read them without the lock.
#ifndef KVFERRY_CONNECTORS_TRANSFER_PAGES_H
#define KVFERRY_CONNECTORS_TRANSFER_PAGES_H

#include "connectors/identity/namespace.h"
#include "kernels/kv/batch.h"

enum {
    MAX_TABLES = 64
};

// What the layers behind one block table have in common.
struct table_shape {
    uint32_t block_tokens; // 0 if no layer uses the table
    uint32_t block_count;  // the least of them
    bool is_state;
};

struct group_heads {
    uint16_t first_head;
    uint16_t head_count; // 0 if the rank has no layer of the group
};

struct kvf_pages {
    kvf_client *client;
    kvf_namespace *space;
    struct mover *mover;
    uint32_t first_layer; // in the namespace; `layers` and `layer_tables` count from it
    uint32_t layer_count;
    uint32_t table_count;
    struct table_shape tables[MAX_TABLES];
    struct group_heads heads[MAX_GROUPS];
    uint8_t layer_tables[MAX_LAYERS];
    struct kv_layer layers[];
};

#endif
