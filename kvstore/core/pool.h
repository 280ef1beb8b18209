// The RAM tier's memory: one memfd, which clients map too.
#ifndef KVFERRY_KVSTORE_CORE_POOL_H
#define KVFERRY_KVSTORE_CORE_POOL_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/machine.h"
#include "kvstore/core/extents.h"
#include "kvstore/protocol.h"

struct pool {
    int fd;
    uint8_t *memory; // begins with the board, so page 0 is never a shard's
    uint64_t size_bytes;
    uint64_t slab_bytes;
    bool has_huge_pages;
    struct extents extents;
    uint32_t node_first_page[MAX_NUMA_NODES]; // each NUMA node has a stretch of slabs

    pthread_t populator; // faults the memory in while the store already serves
    bool has_populator;
    atomic_bool closing;
};

kvf_status pool_open(struct pool *pool, uint64_t size_bytes);
void pool_close(struct pool *pool);

// Prefers the stretch of `numa_node`, which may be -1.
bool pool_take(struct pool *pool, uint32_t page_count, int numa_node, uint32_t *first_page);

static inline struct pool_board *pool_board(const struct pool *pool)
{
    return (struct pool_board *)pool->memory;
}

#endif
