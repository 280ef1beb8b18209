#include "connectors/transfer/mover.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/files.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/transfer/batcher.h"
#include "kernels/kv/cpu.h"

// Small enough that the threads share a single chunk.
#define HOST_BATCH_BYTES (4 * MIB)
#define STORE_YIELD_NS (100 * NS_PER_MS)

static pthread_cond_t *condition_for(struct mover *mover, enum task task)
{
    return &mover->has_work[mover->cuda ? task : 0];
}

static void wake(struct mover *mover, enum task task)
{
    pthread_cond_signal(condition_for(mover, task));
}

static enum task moving_task(const kvf_op *op)
{
    return op->plan.direction == KV_PACK ? TASK_PACK : TASK_UNPACK;
}

static enum task task_of(const struct step *step)
{
    return step->state == STEP_MEASURING ? TASK_MEASURE : moving_task(step->op);
}

void mover_wake_for(const kvf_op *op)
{
    wake(op->mover, op->compresses ? TASK_MEASURE : moving_task(op));
}

void mover_enqueue(struct step *step)
{
    struct mover *mover = step->op->mover;
    TAILQ_INSERT_TAIL(&mover->queues[task_of(step)], step, link);
    step->is_queued = true;
    wake(mover, task_of(step));
}

void mover_dequeue(struct step *step)
{
    if (step->is_queued) {
        TAILQ_REMOVE(&step->op->mover->queues[task_of(step)], step, link);
        step->is_queued = false;
    }
}

// Loads go before stores: someone is waiting for them. A bus is slower each way while it carries
// both, so there a store waits for the loads to end, though not for so long that it starves.
static struct step *next_step(const struct worker *worker)
{
    const struct mover *mover = worker->mover;
    if (!mover->cuda) {
        struct step *step = NULL;
        for (enum task task = 0; task < TASKS && !step; task++) {
            step = TAILQ_FIRST(&mover->queues[task]);
        }
        return step;
    }
    bool yields = worker->task == TASK_PACK && mover->loading_count > 0;
    uint64_t now_ns = yields ? clock_now_ns() : 0;
    struct step *step = TAILQ_FIRST(&mover->queues[worker->task]);
    while (step && (step->op->is_fenced || (yields && now_ns < step->begun_ns + STORE_YIELD_NS))) {
        step = TAILQ_NEXT(step, link);
    }
    return step;
}

kvf_status cuda_result(const struct mover *mover, kvf_status status)
{
    return status == KVF_OK ? KVF_OK
                            : FAIL(status, "GPU %d: %s", mover->device, mover->cuda->last_error());
}

static kvf_status run_batch(const struct worker *worker, struct batcher *batcher,
                            const struct step *step, struct cell_place first, struct cell_place end)
{
    const struct mover *mover = worker->mover;
    struct kv_batch batch;
    TRY(batcher_build(batcher, step, first, end, &mover->client->mapping, &batch));
    if (!mover->cuda) {
        kv_cpu_kernel(0)->run(&batch);
    } else if (batch.cell_count > 0) {
        TRY(cuda_result(mover, mover->cuda->run(mover->on_device, worker->lane, &batch)));
    }
    return batcher_finish(batcher, step);
}

static void finish_step(kvf_client *client, struct step *step, const char *why)
{
    if (step->status == KVF_OK && step->op->plan.direction == KV_PACK &&
        step->state == STEP_MOVING) {
        step->batches_in_flight++; // keeps the step ours while the lock is open
        pthread_mutex_unlock(&client->lock);
        step_seal(step, client->mapping.memory);
        pthread_mutex_lock(&client->lock);
        step->batches_in_flight--;
    }
    step_moved(step, why);
    ops_ask(client);
    link_send(client);
}

// Called and returns with the lock held, and opens it meanwhile.
static void work_on(const struct worker *worker, struct batcher *batcher, struct step *step)
{
    struct mover *mover = worker->mover;
    kvf_client *client = mover->client;
    struct cell_place first = step->next;
    struct cell_place end = batch_end(step, first, mover->batch_bytes);
    step->next = end;
    step->batches_in_flight++;
    if (end.piece == BUFFER_COUNT(step->pieces, struct piece)) {
        mover_dequeue(step);
    }
    if (next_step(worker)) {
        wake(mover, worker->task);
    }
    bool is_load = step->op->plan.direction == KV_UNPACK;
    mover->loading_count += is_load;
    pthread_mutex_unlock(&client->lock);
    kvf_status status = run_batch(worker, batcher, step, first, end);
    pthread_mutex_lock(&client->lock);
    mover->loading_count -= is_load;
    if (is_load && !TAILQ_EMPTY(&mover->queues[TASK_PACK])) {
        wake(mover, TASK_PACK);
    }

    for (size_t i = 0; i < BUFFER_COUNT(batcher->corrupt, uint64_t); i++) {
        note_corrupt(&step->corrupt, ((const uint64_t *)batcher->corrupt.data)[i]);
    }
    if (status != KVF_OK && step->status == KVF_OK) {
        step->status = status;
        mover_dequeue(step);
    }
    if (--step->batches_in_flight == 0 && !step->is_queued) {
        finish_step(client, step, status != KVF_OK ? kvf_last_error() : "a copy failed");
    }
}

static void *run_worker(void *argument)
{
    const struct worker *worker = argument;
    struct mover *mover = worker->mover;
    struct batcher batcher = {0};
    pthread_mutex_lock(&mover->client->lock);
    while (!mover->closing) {
        struct step *step = next_step(worker);
        if (step) {
            work_on(worker, &batcher, step);
        } else {
            pthread_cond_wait(condition_for(mover, worker->task), &mover->client->lock);
        }
    }
    pthread_mutex_unlock(&mover->client->lock);
    batcher_free(&batcher);
    return NULL;
}

static void mover_close(struct mover *mover)
{
    pthread_mutex_lock(&mover->client->lock);
    mover->closing = true;
    for (size_t i = 0; i < TASKS; i++) {
        pthread_cond_broadcast(&mover->has_work[i]);
    }
    pthread_mutex_unlock(&mover->client->lock);
    for (uint32_t i = 0; i < mover->worker_count; i++) {
        pthread_join(mover->workers[i].thread, NULL);
    }
    fences_stop(mover);
    if (mover->on_device) {
        mover->cuda->close(mover->on_device);
    }
    free(mover);
}

static kvf_status open_device(struct mover *mover)
{
    struct kv_cuda_device description;
    TRY(cuda_result(mover, mover->cuda->describe(mover->device, &description)));
    if (!description.has_kernels) {
        return FAIL(KVF_UNSUPPORTED,
                    "this build has no kernels for the %s: rebuild kvferry on this machine",
                    description.name);
    }
    char node[16];
    if (read_text_file(path_format("/sys/bus/pci/devices/%s/numa_node", description.bus_id).text,
                       node, sizeof node)) {
        mover->numa_node = (int)strtol(node, NULL, 10);
    }
    mover->batch_bytes = mover->client->staging_bytes / KV_DIRECTIONS / KV_CUDA_LANES;
    return cuda_result(mover,
                       mover->cuda->open(mover->device, mover->batch_bytes, &mover->on_device));
}

static kvf_status start_workers(struct mover *mover)
{
    if (mover->cuda) {
        TRY(open_device(mover));
        TRY(fences_start(mover));
    }
    uint32_t count = mover->cuda ? TASKS * KV_CUDA_LANES : mover->client->host_threads;
    for (uint32_t i = 0; i < count; i++) {
        struct worker *worker = &mover->workers[i];
        *worker = (struct worker){.mover = mover, .lane = i / TASKS, .task = i % TASKS};
        TRY(thread_start(&worker->thread, "kvf-mover", run_worker, worker));
        mover->worker_count++;
    }
    return KVF_OK;
}

static kvf_status mover_open(kvf_client *client, const struct kv_cuda *cuda, int device,
                             struct mover **opened)
{
    struct mover *mover = malloc(sizeof *mover);
    if (!mover) {
        return FAIL_NO_MEMORY();
    }
    *mover = (struct mover){
        .client = client,
        .cuda = cuda,
        .device = device,
        .numa_node = -1,
        .batch_bytes = HOST_BATCH_BYTES,
        .has_work = {PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER},
    };
    for (size_t i = 0; i < TASKS; i++) {
        TAILQ_INIT(&mover->queues[i]);
    }
    kvf_status status = start_workers(mover);
    if (status != KVF_OK) {
        mover_close(mover);
        return status;
    }
    LIST_INSERT_HEAD(&client->movers, mover, link);
    pthread_mutex_lock(&client->lock);
    mapping_prepare_for(&client->mapping, cuda, device);
    pthread_mutex_unlock(&client->lock);
    *opened = mover;
    return KVF_OK;
}

kvf_status mover_find(kvf_client *client, const struct kv_cuda *cuda, int device,
                      struct mover **mover)
{
    pthread_mutex_lock(&client->registration);
    *mover = LIST_FIRST(&client->movers);
    while (*mover && (*mover)->device != device) {
        *mover = LIST_NEXT(*mover, link);
    }
    kvf_status status = *mover ? KVF_OK : mover_open(client, cuda, device, mover);
    pthread_mutex_unlock(&client->registration);
    return status;
}

void movers_close(kvf_client *client)
{
    for (struct mover *mover = LIST_FIRST(&client->movers), *next; mover; mover = next) {
        next = LIST_NEXT(mover, link);
        mover_close(mover);
    }
}
