// Each process's descriptors, and waiting for them. A simulated one keeps its number taken with a
// real one that is never used.
#ifndef KVFERRY_TESTS_SIMULATION_OS_DESCRIPTORS_H
#define KVFERRY_TESTS_SIMULATION_OS_DESCRIPTORS_H

#include <sys/uio.h>

#include "tests/simulation/os/processes.h"

struct descriptor {
    struct process *owner; // NULL if it is closed
    uint64_t readable_ns;  // from when on
    uint64_t writable_ns;
    void *object; // of its kind; may be NULL, as may these two
    ssize_t (*write)(int fd, const struct iovec *parts, int count);
    void (*close)(void *object);
    const struct process *watched; // it turns readable when this ends
};

// Gives the calling process a real descriptor, unless that is -1.
int descriptor_adopt(int fd);

// One that is neither readable nor writable.
int descriptor_open(void);

// It must be the calling process's.
struct descriptor *descriptor_of(int fd);
void descriptor_set_times(struct descriptor *descriptor, uint64_t readable_ns,
                          uint64_t writable_ns);

// For a process that has ended. Returns how many were open.
uint32_t descriptors_release(const struct process *process);

#endif
