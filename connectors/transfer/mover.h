// The threads that move cells between the pool and the pages: one mover for host memory and one
// for each GPU, kept until the client closes. A thread takes a batch from the oldest step, and
// runs it to the end.
#ifndef KVFERRY_CONNECTORS_TRANSFER_MOVER_H
#define KVFERRY_CONNECTORS_TRANSFER_MOVER_H

#include "connectors/transfer/fences.h"

enum {
    MAX_MOVER_THREADS = 64
};

// Measuring leaves the bus idle, so on a GPU it has threads of its own and runs beside the packing.
enum task {
    TASK_UNPACK,
    TASK_PACK,
    TASK_MEASURE,
    TASKS
};

struct worker {
    struct mover *mover;
    pthread_t thread;
    uint32_t lane;
    enum task task; // that it does on a GPU; on the host it does all, the earlier first
};

struct mover {
    LIST_ENTRY(mover) link;
    kvf_client *client;
    const struct kv_cuda *cuda; // NULL for host memory
    struct kv_cuda_mover *on_device;
    int device;
    int numa_node; // nearest to the GPU, or -1
    uint64_t batch_bytes;
    uint32_t worker_count;
    struct worker workers[MAX_MOVER_THREADS];
    struct fences fences;

    // Under the client's lock.
    TAILQ_HEAD(, step) queues[TASKS];
    pthread_cond_t has_work[TASKS];
    uint32_t loading_count; // of batches
    bool closing;
};

// Finds the client's mover for a device, or for host memory if `cuda` is NULL, or starts it.
kvf_status mover_find(kvf_client *client, const struct kv_cuda *cuda, int device,
                      struct mover **mover);
void movers_close(kvf_client *client);

// Gives a failure of the CUDA module its message.
kvf_status cuda_result(const struct mover *mover, kvf_status status);

// These need the lock. Dequeuing a step that is not queued does nothing.
void mover_enqueue(struct step *step);
void mover_dequeue(struct step *step);
void mover_wake_for(const kvf_op *op);

#endif
