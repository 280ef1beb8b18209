// Decides which calls go wrong.
#ifndef KVFERRY_TESTS_SIMULATION_OS_FAULTS_H
#define KVFERRY_TESTS_SIMULATION_OS_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

enum fault {
    // A call reports these.
    FAULT_NO_MEMORY,
    FAULT_NO_RESOURCE, // a thread or a descriptor
    FAULT_READ,
    FAULT_WRITE,
    FAULT_SYNC,
    FAULT_RESET, // of a connection, with the loss of what was on its way
    FAULT_BULK_READ,
    REPORTED_FAULTS,

    FAULT_SLOW_THREAD = REPORTED_FAULTS,
    FAULT_SPURIOUS_WAKEUP,
    FAULT_SHORT_TRANSFER,
    FAULT_DISK_STALL,
    FAULT_LOST_WRITE,
    FAULT_MISDIRECTED_WRITE,
    FAULT_LATE_MESSAGE,
    FAULT_LOST_MESSAGE,
    FAULT_REPEATED_MESSAGE,
    FAULT_BULK_STALL,
    FAULT_BULK_DAMAGE,
    FAULTS,
};

// Turns on a few kinds, each at a rate of its own: with all at once, little would get far.
void faults_start_at_random(void);

// Of the calls that can report a fault, only this one does, counted from 1.
void faults_start_at_call(uint64_t number);
void faults_stop(void);

// Asked wherever the fault could happen.
bool fault_strikes(enum fault fault);
bool fault_has_struck(enum fault fault);

// Returns when a machine has reached such a place `count` times, or at the deadline.
void faults_await_place(uint32_t machine, enum fault fault, uint64_t count, uint64_t deadline_ns);

#endif
