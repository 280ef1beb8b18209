// Threads that behave inside someone else's program.
#ifndef KVFERRY_BASE_THREAD_H
#define KVFERRY_BASE_THREAD_H

#include <pthread.h>

#include "kvferry.h"

// The thread takes no asynchronous signal: those are the host program's, and a write to a closed
// socket must not raise SIGPIPE in it. `name` has at most 15 characters.
kvf_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

// Returns false once `deadline_ns`, by clock_now_ns, has passed.
bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ns);

// Wakes whoever polls an eventfd, and takes that wake-up back.
void wakeup_send(int event_fd);
void wakeup_clear(int event_fd);

#endif
