// Allocations and mappings, which can fail, and of which each process's are known.
#ifndef KVFERRY_TESTS_SIMULATION_OS_MEMORY_H
#define KVFERRY_TESTS_SIMULATION_OS_MEMORY_H

#include "tests/simulation/os/processes.h"

void memory_require_none(const struct process *process);
void memory_release(struct process *process);

#endif
