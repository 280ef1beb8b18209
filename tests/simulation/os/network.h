// Stream sockets, within a machine and between machines. Those between are told apart by port.
#ifndef KVFERRY_TESTS_SIMULATION_OS_NETWORK_H
#define KVFERRY_TESTS_SIMULATION_OS_NETWORK_H

#include <stdint.h>

// When something that is sent now gets there.
uint64_t network_arrival_ns(uint32_t from_machine, uint32_t to_machine);

// Holds up all that goes one way. Connections that are silent for too long break.
void network_cut(uint32_t from_machine, uint32_t to_machine, uint64_t duration_ns);

// The machine's connections end without a word to the other side.
void network_lose_power(uint32_t machine);

#endif
