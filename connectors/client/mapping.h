// The store's RAM pool in this process. A thread makes it ready slab by slab: it faults the pages
// in and, once a GPU is in use, pins them. Transfers work all the while.
#ifndef KVFERRY_CONNECTORS_CLIENT_MAPPING_H
#define KVFERRY_CONNECTORS_CLIENT_MAPPING_H

#include <pthread.h>
#include <stdatomic.h>

#include "kernels/kv/cuda_module.h"
#include "kvstore/protocol.h"

enum slab_state {
    SLAB_MAPPED,
    SLAB_POPULATED,
    SLAB_PINNED,
    SLAB_UNPINNABLE
};

// Under the client's lock. The memory stays while any operation is unreleased.
struct mapping {
    uint8_t *memory; // NULL without a store
    uint64_t size_bytes;
    uint64_t slab_bytes;
    uint64_t compresses; // a bit for each kvf_memory whose stores are to be coded
    uint32_t slab_count;
    _Atomic uint8_t *slabs;  // their states
    atomic_uint wanted_slab; // where the pinner should go on
    pthread_t pinner;
    pthread_cond_t has_work;
    atomic_bool detaching;

    // These outlast a store.
    enum slab_state goal;
    const struct kv_cuda *cuda;
    int device;
};

// For the link's thread; they take the lock.
kvf_status mapping_attach(kvf_client *client, int pool_fd, const struct hello_reply *hello);
void mapping_detach(kvf_client *client);

// Pages have been registered: on `device`, or in host memory if `cuda` is NULL.
void mapping_prepare_for(struct mapping *mapping, const struct kv_cuda *cuda, int device);
bool mapping_is_ready(const struct mapping *mapping);

// Of the store's last purge. There must be a pool.
uint64_t mapping_generation(const struct mapping *mapping);

// Needs no lock. If the answer is no, that slab is pinned next.
bool mapping_is_pinned(struct mapping *mapping, uint64_t offset);

#endif
