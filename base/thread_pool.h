// Threads that share out the tasks of one job at a time.
#ifndef KVFERRY_BASE_THREAD_POOL_H
#define KVFERRY_BASE_THREAD_POOL_H

#include "kvferry.h"

struct thread_pool;

// `thread` is below the pool's thread count, and no two running tasks have the same.
typedef void thread_pool_task(const void *job, uint32_t task, uint32_t thread);

// The count includes whoever calls thread_pool_run, so a pool of one starts no thread.
kvf_status thread_pool_open(const char *name, uint32_t thread_count, struct thread_pool **pool);
void thread_pool_close(struct thread_pool *pool);

// Starts the tasks in order, and returns when all have ended. One caller at a time.
void thread_pool_run(struct thread_pool *pool, thread_pool_task *run, const void *job,
                     uint32_t task_count);

#endif
