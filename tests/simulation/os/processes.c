#include "tests/simulation/os/processes.h"

#include <stdlib.h>

#include "tests/simulation/os/descriptors.h"
#include "tests/simulation/os/memory.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

static void end_process(struct process *process, bool has_cleaned_up)
{
    if (has_cleaned_up) {
        memory_require_none(process);
    }
    process->has_ended = true;
    uint32_t thread_count = threads_end(process);
    uint32_t descriptor_count = descriptors_release(process);
    memory_release(process);
    REQUIRE(!has_cleaned_up || thread_count + descriptor_count == 0,
            "%u threads and %u descriptors were left", thread_count, descriptor_count);
    threads_wake_all(process);
}

static void *run_process(void *argument)
{
    struct process *process = argument;
    note("starts");
    bool has_cleaned_up = process->run(process->argument);
    note("exits");
    tally("exits checked for leaks", has_cleaned_up);
    end_process(process, has_cleaned_up);
    return NULL;
}

struct process *process_start(const char *name, uint32_t machine, program *run, void *argument)
{
    struct process *process = own_memory(sizeof *process);
    *process = (struct process){.name = name, .machine = machine, .run = run, .argument = argument};
    thread_spawn(process, run_process, process);
    return process;
}

void process_ask_to_stop(struct process *process)
{
    process->must_stop = true;
    threads_wake_all(process);
}

void process_kill(struct process *process)
{
    if (!process->has_ended) {
        end_process(process, false);
    }
}

void process_freeze(struct process *process, uint64_t duration_ns)
{
    if (process->thaws_ns <= now_ns) {
        process->thaws_ns = now_ns + duration_ns;
        process->frozen_ns += duration_ns;
    }
}

void process_join(struct process *process)
{
    while (!process->has_ended) {
        thread_wait(process, NO_DEADLINE);
    }
}

// libevent seeds the order of its callbacks with it.
REPLACE(int, getpid, void)
{
    return 1;
}

REPLACE(long, getrandom, uint8_t *bytes, size_t size, unsigned flags)
{
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)draw_below(UINT8_MAX + 1);
    }
    return (long)size;
}
