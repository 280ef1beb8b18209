#include "tests/simulation/os/faults.h"

#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

static const struct {
    const char *name;
    uint64_t run_odds;  // it is on in one of so many runs
    uint64_t call_odds; // and then strikes one of so many calls, or up to 16 times fewer
} kinds[FAULTS] = {
    [FAULT_NO_MEMORY] = {"fault: no memory", 4, 100},
    [FAULT_NO_RESOURCE] = {"fault: no thread or descriptor", 6, 30},
    [FAULT_READ] = {"fault: failed read", 10, 4},
    [FAULT_WRITE] = {"fault: failed write", 4, 4},
    [FAULT_SYNC] = {"fault: failed sync", 6, 8},
    [FAULT_RESET] = {"fault: reset connection", 4, 50},
    [FAULT_BULK_READ] = {"fault: failed read of a peer", 4, 3},
    [FAULT_SLOW_THREAD] = {"fault: slow thread", 2, 4},
    [FAULT_SPURIOUS_WAKEUP] = {"fault: spurious wake-up", 4, 8},
    [FAULT_SHORT_TRANSFER] = {"fault: short transfer", 3, 4},
    [FAULT_DISK_STALL] = {"fault: stalled disk", 3, 5},
    [FAULT_LOST_WRITE] = {"fault: lost write", 10, 4},
    [FAULT_MISDIRECTED_WRITE] = {"fault: misdirected write", 8, 3},
    [FAULT_LATE_MESSAGE] = {"fault: late message", 3, 8},
    [FAULT_LOST_MESSAGE] = {"fault: lost message", 6, 10},
    [FAULT_REPEATED_MESSAGE] = {"fault: repeated message", 6, 5},
    [FAULT_BULK_STALL] = {"fault: stalled read of a peer", 3, 2},
    [FAULT_BULK_DAMAGE] = {"fault: damaged read of a peer", 10, 2},
};

static bool is_on;
static uint64_t odds[FAULTS]; // 0 for never
static uint64_t failing_call;
static bool has_struck[FAULTS];
static struct {
    uint32_t machine;
    enum fault fault;
    uint64_t count;
} awaited;

void faults_start_at_random(void)
{
    is_on = true;
    for (size_t i = 0; i < FAULTS; i++) {
        uint64_t least = kinds[i].call_odds;
        odds[i] = one_in(kinds[i].run_odds) ? draw_scaled(least, 16 * least) : 0;
    }
}

void faults_start_at_call(uint64_t number)
{
    is_on = true;
    failing_call = number;
}

void faults_stop(void)
{
    is_on = false;
}

bool fault_strikes(enum fault fault)
{
    const struct process *process = this_process();
    if (!is_on || !process || process->machine == NO_MACHINE) {
        return false;
    }
    if (awaited.count > 0 && awaited.fault == fault && awaited.machine == process->machine &&
        --awaited.count == 0) {
        threads_wake_all(&awaited);
    }
    bool is_chosen = fault < REPORTED_FAULTS && ++outcome->fallible_calls == failing_call;
    if (!is_chosen && (odds[fault] == 0 || !one_in(odds[fault]))) {
        return false;
    }
    if (fault != FAULT_SLOW_THREAD && fault != FAULT_SPURIOUS_WAKEUP) {
        note("%s", kinds[fault].name);
    }
    tally(kinds[fault].name, 1);
    has_struck[fault] = true;
    return true;
}

bool fault_has_struck(enum fault fault)
{
    return has_struck[fault];
}

void faults_await_place(uint32_t machine, enum fault fault, uint64_t count, uint64_t deadline_ns)
{
    awaited.machine = machine;
    awaited.fault = fault;
    awaited.count = count;
    thread_wait(&awaited, deadline_ns);
    awaited.count = 0;
}
