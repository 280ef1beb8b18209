#include "base/thread.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>

#include "base/clock.h"
#include "base/status.h"

kvf_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        sigdelset(&blocked, faults[i]);
    }
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error != 0) {
        return FAIL(KVF_NO_MEMORY, "cannot start the %s thread: %s", name, error_text(error));
    }
    pthread_setname_np(*thread, name);
    return KVF_OK;
}

bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ns)
{
    struct timespec until = {
        .tv_sec = (time_t)(deadline_ns / NS_PER_SECOND),
        .tv_nsec = (long)(deadline_ns % NS_PER_SECOND),
    };
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until) == 0;
}

void wakeup_send(int event_fd)
{
    eventfd_write(event_fd, 1);
}

void wakeup_clear(int event_fd)
{
    eventfd_t count = 0;
    eventfd_read(event_fd, &count);
}
