// The namespaces that have chunks in the store.
#ifndef KVFERRY_KVSTORE_CORE_CATALOG_H
#define KVFERRY_KVSTORE_CORE_CATALOG_H

#include <sys/queue.h>

#include "kvstore/protocol.h"

enum tier {
    TIER_RAM,
    TIER_DISK,
    TIERS
};

struct space {
    LIST_ENTRY(space) link;
    struct namespace_shape shape;
    uint16_t full_groups;     // a bit for each group with full attention
    uint32_t recorded_drives; // a bit for each drive whose index has this namespace
    uint64_t chunk_count;
    uint64_t pages[TIERS];
    char description[]; // JSON, for people
};

LIST_HEAD(catalog, space);

bool shape_is_valid(const struct namespace_shape *shape);

// Whether the heads, layers and tokens lie within the shape.
bool shape_holds(const struct namespace_shape *shape, const struct shard_run *run);

struct space *catalog_find(const struct catalog *catalog, const kvf_digest *id);

// Finds the namespace, or adds it. NULL for lack of memory.
struct space *catalog_add(struct catalog *catalog, const struct namespace_shape *shape,
                          const char *description);
void catalog_remove(struct space *space);
void catalog_clear(struct catalog *catalog);

#endif
