// Threads that run one at a time, in an order that the seed decides. Time passes only when they
// all wait, or read the clock.
#ifndef KVFERRY_TESTS_SIMULATION_OS_THREADS_H
#define KVFERRY_TESTS_SIMULATION_OS_THREADS_H

#include "base/clock.h"
#include "tests/simulation/os/processes.h"

#define NS_PER_US ((uint64_t)1000)

extern uint64_t now_ns;

struct thread;

struct thread *thread_spawn(struct process *process, void *(*run)(void *), void *argument);
void thread_join(struct thread *thread);

// Hands the processor to the threads, for good.
__attribute__((noreturn)) void threads_run(void);

// NULL before that.
struct process *this_process(void);

// Waits for a wake-up at `object`, which is any address. False if the deadline came first.
bool thread_wait(const void *object, uint64_t deadline_ns);
void thread_sleep(uint64_t duration_ns);
void threads_wake_all(const void *object);
void threads_wake_one(const void *object);

// Perhaps lets others run.
void thread_preempt(void);

// Ends a process's threads where they stand, but for the caller. Returns how many there were.
uint32_t threads_end(const struct process *process);

#endif
