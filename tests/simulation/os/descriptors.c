#include "tests/simulation/os/descriptors.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

enum {
    MAX_DESCRIPTORS = 1024
};

static struct descriptor table[MAX_DESCRIPTORS];

int descriptor_adopt(int fd)
{
    if (fd >= 0) {
        ASSERT(fd < MAX_DESCRIPTORS);
        table[fd] = (struct descriptor){this_process(), NO_DEADLINE, .writable_ns = NO_DEADLINE};
    }
    return fd;
}

int descriptor_open(void)
{
    int fd = dup(STDERR_FILENO);
    ASSERT(fd >= 0);
    return descriptor_adopt(fd);
}

struct descriptor *descriptor_of(int fd)
{
    REQUIRE(fd >= 0 && fd < MAX_DESCRIPTORS && table[fd].owner == this_process(),
            "descriptor %d is used, and is not open", fd);
    return &table[fd];
}

// Any address that is the process's alone will do.
static const void *pollers_of(const struct process *process)
{
    return &process->allocations;
}

void descriptor_set_times(struct descriptor *descriptor, uint64_t readable_ns, uint64_t writable_ns)
{
    if (readable_ns < descriptor->readable_ns || writable_ns < descriptor->writable_ns) {
        threads_wake_all(pollers_of(descriptor->owner));
    }
    descriptor->readable_ns = readable_ns;
    descriptor->writable_ns = writable_ns;
}

static int release(int fd)
{
    if (table[fd].close) {
        table[fd].close(table[fd].object);
    }
    table[fd] = (struct descriptor){0};
    return real_close(fd);
}

uint32_t descriptors_release(const struct process *process)
{
    uint32_t count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        if (table[fd].owner == process) {
            release(fd);
            count++;
        } else if (table[fd].watched == process) {
            descriptor_set_times(&table[fd], now_ns, NO_DEADLINE);
        }
    }
    return count;
}

REPLACE(int, close, int fd)
{
    descriptor_of(fd);
    return release(fd);
}

REPLACE(ssize_t, writev, int fd, const struct iovec *parts, int count)
{
    return descriptor_of(fd)->write(fd, parts, count);
}

REPLACE(ssize_t, write, int fd, const void *bytes, size_t size)
{
    return fake_writev(fd, &(struct iovec){(void *)bytes, size}, 1);
}

REPLACE(int, poll, struct pollfd *watched, nfds_t count, int timeout_ms)
{
    uint64_t deadline_ns = timeout_ms < 0 ? NO_DEADLINE : now_ns + timeout_ms * NS_PER_MS;
    thread_preempt();
    for (;;) {
        int ready_count = 0;
        uint64_t next_ns = deadline_ns;
        for (struct pollfd *each = watched; each < watched + count; each++) {
            const struct descriptor *descriptor = descriptor_of(each->fd);
            uint64_t in_ns = each->events & POLLIN ? descriptor->readable_ns : NO_DEADLINE;
            uint64_t out_ns = each->events & POLLOUT ? descriptor->writable_ns : NO_DEADLINE;
            each->revents = (in_ns <= now_ns ? POLLIN : 0) | (out_ns <= now_ns ? POLLOUT : 0);
            ready_count += each->revents != 0;
            next_ns = MIN(next_ns, MIN(in_ns, out_ns));
        }
        if (next_ns <= now_ns) {
            now_ns += NS_PER_US;
            return ready_count;
        }
        thread_wait(pollers_of(this_process()), next_ns);
    }
}

// For the signals of libevent, which never come.
REPLACE(int, pipe2, int ends[2], int flags)
{
    ends[0] = descriptor_open();
    ends[1] = descriptor_open();
    return 0;
}

REPLACE(int, eventfd, unsigned count, int flags)
{
    return fault_strikes(FAULT_NO_RESOURCE) ? fail_with(EMFILE) : descriptor_open();
}

REPLACE(int, eventfd_write, int fd, eventfd_t count)
{
    descriptor_set_times(descriptor_of(fd), 0, NO_DEADLINE);
    return 0;
}

REPLACE(int, eventfd_read, int fd, eventfd_t *count)
{
    descriptor_set_times(descriptor_of(fd), NO_DEADLINE, NO_DEADLINE);
    return 0;
}
