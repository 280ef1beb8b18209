#include "connectors/transfer/fences.h"

#include <time.h>

#include "base/status.h"
#include "base/thread.h"
#include "connectors/transfer/mover.h"

enum {
    POLL_INTERVAL_NS = 100 * 1000,
    OPS_PER_LOOK = 64
};

kvf_status fence_make(kvf_op *op, void *stream)
{
    const struct mover *mover = op->mover;
    return mover->cuda
               ? cuda_result(mover, mover->cuda->fence_create(mover->on_device, stream, &op->fence))
               : KVF_OK;
}

void fence_free(kvf_op *op)
{
    if (op->fence) {
        pthread_mutex_lock(&op->mover->fences.watching);
        op->mover->cuda->fence_free(op->mover->on_device, op->fence);
        pthread_mutex_unlock(&op->mover->fences.watching);
    }
}

void fence_watch(kvf_op *op)
{
    if (op->fence) {
        op->is_fenced = true;
        TAILQ_INSERT_TAIL(&op->mover->fences.fenced, op, fence_link);
        pthread_cond_signal(&op->mover->fences.has_fenced);
    }
}

void fence_forget(kvf_op *op)
{
    if (op->is_fenced) {
        op->is_fenced = false;
        TAILQ_REMOVE(&op->mover->fences.fenced, op, fence_link);
    }
}

// Takes the next few in turn, and returns whether any had passed.
static bool look(struct mover *mover)
{
    struct fences *fences = &mover->fences;
    pthread_mutex_t *lock = &mover->client->lock;
    kvf_op *ops[OPS_PER_LOOK];
    size_t count = 0;
    pthread_mutex_lock(&fences->watching);
    pthread_mutex_lock(lock);
    for (kvf_op *op; count < OPS_PER_LOOK && (op = TAILQ_FIRST(&fences->fenced)) &&
                     (count == 0 || op != ops[0]);) {
        TAILQ_REMOVE(&fences->fenced, op, fence_link);
        TAILQ_INSERT_TAIL(&fences->fenced, op, fence_link);
        ops[count++] = op;
    }
    pthread_mutex_unlock(lock);
    bool any_passed = false;
    for (size_t i = 0; i < count; i++) {
        if (mover->cuda->fence_has_passed(mover->on_device, ops[i]->fence)) {
            pthread_mutex_lock(lock);
            fence_forget(ops[i]);
            mover_wake_for(ops[i]);
            pthread_mutex_unlock(lock);
            any_passed = true;
        }
    }
    pthread_mutex_unlock(&fences->watching);
    return any_passed;
}

static void *watch(void *argument)
{
    struct mover *mover = argument;
    pthread_mutex_t *lock = &mover->client->lock;
    pthread_mutex_lock(lock);
    while (!mover->closing) {
        if (TAILQ_EMPTY(&mover->fences.fenced)) {
            pthread_cond_wait(&mover->fences.has_fenced, lock);
            continue;
        }
        pthread_mutex_unlock(lock);
        if (!look(mover)) {
            nanosleep(&(struct timespec){.tv_nsec = POLL_INTERVAL_NS}, NULL);
        }
        pthread_mutex_lock(lock);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

kvf_status fences_start(struct mover *mover)
{
    struct fences *fences = &mover->fences;
    *fences = (struct fences){.watching = PTHREAD_MUTEX_INITIALIZER,
                              .has_fenced = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&fences->fenced);
    TRY(thread_start(&fences->watcher, "kvf-fences", watch, mover));
    fences->has_watcher = true;
    return KVF_OK;
}

void fences_stop(struct mover *mover)
{
    if (mover->fences.has_watcher) {
        pthread_cond_signal(&mover->fences.has_fenced);
        pthread_join(mover->fences.watcher, NULL);
    }
}
