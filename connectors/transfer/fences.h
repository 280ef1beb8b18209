// Holds a GPU transfer back until the work that its caller had queued is done.
//
// The waiting is on the host. A wait queued on our streams would stop every transfer behind it,
// and could not be cancelled.
#ifndef KVFERRY_CONNECTORS_TRANSFER_FENCES_H
#define KVFERRY_CONNECTORS_TRANSFER_FENCES_H

#include "connectors/transfer/op.h"

struct fences {
    pthread_t watcher;
    bool has_watcher;
    pthread_mutex_t watching; // keeps operations from being freed; taken before the client's lock

    // Under the client's lock.
    TAILQ_HEAD(, kvf_op) fenced;
    pthread_cond_t has_fenced;
};

kvf_status fences_start(struct mover *mover);

// After the mover has been marked as closing.
void fences_stop(struct mover *mover);

// For host memory there is no fence. Neither of these may be called with the lock held.
kvf_status fence_make(kvf_op *op, void *stream);
void fence_free(kvf_op *op);

// These need the lock, and do nothing where there is nothing to do.
void fence_watch(kvf_op *op);
void fence_forget(kvf_op *op);

#endif
