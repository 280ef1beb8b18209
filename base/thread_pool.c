// A job waits for its tasks, never for threads: a worker that the system does not run takes no
// task and delays nobody. That keeps the pool useful when there are more threads than processors.
#include "base/thread_pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"

enum {
    WORKER_SPIN_NS = 200 * 1000, // longer than the gaps between the jobs of a step
    CALLER_SPIN_NS = 50 * 1000,
};

struct worker {
    struct thread_pool *pool;
    pthread_t thread;
    uint32_t index;
};

// Atomics are sequentially consistent. Whoever sleeps first says so and then looks for a reason
// not to, and whoever wakes first gives the reason and then looks for sleepers: one sees the other.
struct thread_pool {
    // Written before `unclaimed` rises, and read only by those who hold a task.
    thread_pool_task *run;
    const void *job;
    uint32_t task_count;

    _Atomic int64_t unclaimed; // below 0 when several threads have found none
    atomic_uint unfinished;
    atomic_uint sleeping_workers;
    atomic_bool caller_sleeps;
    atomic_bool closing;

    pthread_mutex_t lock;
    pthread_cond_t job_started;
    pthread_cond_t job_ended;
    uint32_t worker_count;
    struct worker workers[];
};

static void wake(struct thread_pool *pool, pthread_cond_t *condition)
{
    // Once we have held the lock, whoever decided to sleep is waiting.
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(condition);
}

static void run_tasks(struct thread_pool *pool, uint32_t thread)
{
    int64_t left = 0;
    while ((left = pool->unclaimed--) > 0) {
        pool->run(pool->job, pool->task_count - (uint32_t)left, thread);
        if (--pool->unfinished == 0 && pool->caller_sleeps) {
            wake(pool, &pool->job_ended);
        }
    }
}

static bool is_idle(struct thread_pool *pool)
{
    return pool->unclaimed <= 0 && !pool->closing;
}

static void await_job(struct thread_pool *pool)
{
    uint64_t deadline_ns = clock_now_ns() + WORKER_SPIN_NS;
    while (is_idle(pool) && clock_now_ns() < deadline_ns) {
        sched_yield(); // the thread that will bring the next job may be waiting for this processor
    }
    if (is_idle(pool)) {
        pthread_mutex_lock(&pool->lock);
        pool->sleeping_workers++;
        while (is_idle(pool)) {
            pthread_cond_wait(&pool->job_started, &pool->lock);
        }
        pool->sleeping_workers--;
        pthread_mutex_unlock(&pool->lock);
    }
}

static void await_end(struct thread_pool *pool)
{
    // No yielding here: that could give a whole time slice to another program at every job.
    uint64_t deadline_ns = clock_now_ns() + CALLER_SPIN_NS;
    while (pool->unfinished > 0 && clock_now_ns() < deadline_ns) {
    }
    if (pool->unfinished > 0) {
        pthread_mutex_lock(&pool->lock);
        pool->caller_sleeps = true;
        while (pool->unfinished > 0) {
            pthread_cond_wait(&pool->job_ended, &pool->lock);
        }
        pool->caller_sleeps = false;
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *work(void *argument)
{
    const struct worker *worker = argument;
    while (!worker->pool->closing) {
        run_tasks(worker->pool, worker->index);
        await_job(worker->pool);
    }
    return NULL;
}

void thread_pool_run(struct thread_pool *pool, thread_pool_task *run, const void *job,
                     uint32_t task_count)
{
    if (task_count <= 1 || pool->worker_count == 0) {
        for (uint32_t task = 0; task < task_count; task++) {
            run(job, task, 0);
        }
        return;
    }
    pool->run = run;
    pool->job = job;
    pool->task_count = task_count;
    pool->unfinished = task_count;
    pool->unclaimed = task_count;
    if (pool->sleeping_workers > 0) {
        wake(pool, &pool->job_started);
    }
    run_tasks(pool, 0);
    await_end(pool);
}

kvf_status thread_pool_open(const char *name, uint32_t thread_count, struct thread_pool **opened)
{
    ASSERT(thread_count > 0);
    struct thread_pool *pool = calloc(1, sizeof *pool + thread_count * sizeof *pool->workers);
    if (!pool) {
        return FAIL_NO_MEMORY();
    }
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->job_started, NULL);
    pthread_cond_init(&pool->job_ended, NULL);
    for (; pool->worker_count + 1 < thread_count; pool->worker_count++) {
        struct worker *worker = &pool->workers[pool->worker_count];
        *worker = (struct worker){.pool = pool, .index = pool->worker_count + 1};
        kvf_status status = thread_start(&worker->thread, name, work, worker);
        if (status != KVF_OK) {
            thread_pool_close(pool);
            return status;
        }
    }
    *opened = pool;
    return KVF_OK;
}

void thread_pool_close(struct thread_pool *pool)
{
    if (!pool) {
        return;
    }
    pool->closing = true;
    wake(pool, &pool->job_started);
    for (uint32_t i = 0; i < pool->worker_count; i++) {
        pthread_join(pool->workers[i].thread, NULL);
    }
    pthread_cond_destroy(&pool->job_ended);
    pthread_cond_destroy(&pool->job_started);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
