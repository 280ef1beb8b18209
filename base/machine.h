// What this machine, or the container around us, offers.
#ifndef KVFERRY_BASE_MACHINE_H
#define KVFERRY_BASE_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_NUMA_NODES = 64
};

// Physical memory, or the control group's limit if that is lower.
uint64_t machine_memory_bytes(void);

// The processors that this thread may run on.
uint32_t machine_processor_count(void);

// A bit for each NUMA node from which we may allocate; 0 if the kernel does not say.
uint64_t machine_numa_nodes(void);

// Whether the settings let a program ask for transparent huge pages in shared memory.
bool machine_allows_huge_pages(void);

// For a process that is ours: lets it have as many descriptors as it may, and makes a write to a
// closed socket or past the limit on files an error and not its end.
void prepare_to_serve(void);

// Faults in a shared mapping, writable, without changing its bytes.
void populate_memory(void *memory, size_t size_bytes);

#endif
