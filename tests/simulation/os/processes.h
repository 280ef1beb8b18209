// A process owns threads, memory and descriptors, and loses them all when it ends.
#ifndef KVFERRY_TESTS_SIMULATION_OS_PROCESSES_H
#define KVFERRY_TESTS_SIMULATION_OS_PROCESSES_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

enum {
    MAX_MACHINES = 3,
    NO_MACHINE = MAX_MACHINES, // of the process that runs the world, which no fault strikes
};

// Returns whether it has given everything back, which is then checked.
typedef bool program(void *argument);

struct process {
    const char *name;
    uint32_t machine;
    program *run;
    void *argument;
    bool must_stop; // as after SIGTERM
    bool has_ended;
    uint64_t thaws_ns;
    uint64_t frozen_ns; // in all, up to `thaws_ns`
    LIST_HEAD(, allocation) allocations;
};

// It stays readable after it has ended. Whoever waits at its address is woken by a stop or an end.
struct process *process_start(const char *name, uint32_t machine, program *run, void *argument);
void process_ask_to_stop(struct process *process);
void process_kill(struct process *process);
void process_freeze(struct process *process, uint64_t duration_ns);
void process_join(struct process *process);

#endif
