// Files are real, and never synced. What a power cut could still take back of them is kept here.
// Names and lengths are durable at once.
#ifndef KVFERRY_TESTS_SIMULATION_OS_DISKS_H
#define KVFERRY_TESTS_SIMULATION_OS_DISKS_H

#include <stdint.h>

// Keeps, drops or tears each write that was not synced. The machine's processes have been killed.
void disks_lose_power(uint32_t machine);

#endif
