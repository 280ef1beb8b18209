// POSIX threads and the clock, on top of threads.h.
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/time.h>
#include <time.h>

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

#define CLOCK_READ_NS 100 // so that a loop which watches the clock ends
#define WALL_AT_BOOT_NS (1700 * 1000 * 1000 * NS_PER_SECOND)

REPLACE(int, pthread_create, struct thread **thread, const pthread_attr_t *attributes,
        void *(*run)(void *), void *argument)
{
    if (fault_strikes(FAULT_NO_RESOURCE)) {
        return EAGAIN;
    }
    *thread = thread_spawn(this_process(), run, argument);
    thread_preempt();
    return 0;
}

REPLACE(int, pthread_join, struct thread *thread, void **result)
{
    thread_join(thread);
    return 0;
}

REPLACE(int, pthread_detach, struct thread *thread)
{
    return 0;
}

REPLACE(int, pthread_setname_np, struct thread *thread, const char *name)
{
    return 0;
}

// Or the alarm that ends a run which is stuck would be blocked.
REPLACE(int, pthread_sigmask, int how, const sigset_t *set, sigset_t *previous)
{
    return 0;
}

// A new mutex begins with zeros.
struct mutex {
    bool is_held;
    bool is_wanted;
};

static void release(struct mutex *mutex)
{
    REQUIRE(mutex->is_held, "a mutex was unlocked twice");
    if (mutex->is_wanted) {
        threads_wake_all(mutex);
    }
    *mutex = (struct mutex){0};
}

REPLACE(int, pthread_mutex_lock, struct mutex *mutex)
{
    thread_preempt();
    while (mutex->is_held) {
        mutex->is_wanted = true;
        thread_wait(mutex, NO_DEADLINE);
    }
    mutex->is_held = true;
    return 0;
}

REPLACE(int, pthread_mutex_unlock, struct mutex *mutex)
{
    release(mutex);
    thread_preempt();
    return 0;
}

static int await_signal(pthread_cond_t *condition, struct mutex *mutex, uint64_t deadline_ns)
{
    release(mutex);
    bool is_woken = fault_strikes(FAULT_SPURIOUS_WAKEUP) || thread_wait(condition, deadline_ns);
    fake_pthread_mutex_lock(mutex);
    return is_woken ? 0 : ETIMEDOUT;
}

REPLACE(int, pthread_cond_wait, pthread_cond_t *condition, struct mutex *mutex)
{
    return await_signal(condition, mutex, NO_DEADLINE);
}

REPLACE(int, pthread_cond_clockwait, pthread_cond_t *condition, struct mutex *mutex,
        clockid_t clock, const struct timespec *until)
{
    return await_signal(condition, mutex, until->tv_sec * NS_PER_SECOND + until->tv_nsec);
}

REPLACE(int, pthread_cond_signal, pthread_cond_t *condition)
{
    threads_wake_one(condition);
    return 0;
}

REPLACE(int, pthread_cond_broadcast, pthread_cond_t *condition)
{
    threads_wake_all(condition);
    return 0;
}

REPLACE(int, sched_yield, void)
{
    thread_sleep(10 * NS_PER_US);
    return 0;
}

REPLACE(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    now_ns += CLOCK_READ_NS;
    uint64_t time_ns = now_ns + (clock == CLOCK_REALTIME ? WALL_AT_BOOT_NS : 0);
    *time = (struct timespec){(time_t)(time_ns / NS_PER_SECOND), (long)(time_ns % NS_PER_SECOND)};
    return 0;
}

REPLACE(int, gettimeofday, struct timeval *time, void *zone)
{
    struct timespec fine;
    fake_clock_gettime(CLOCK_REALTIME, &fine);
    TIMESPEC_TO_TIMEVAL(time, &fine);
    return 0;
}
