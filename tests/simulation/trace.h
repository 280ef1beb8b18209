// One run: the draws that its seed gives, and the record of what came of them.
#ifndef KVFERRY_TESTS_SIMULATION_TRACE_H
#define KVFERRY_TESTS_SIMULATION_TRACE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/util.h"
#include "tests/support/mix_bits.h"

enum {
    MAX_TALLIES = 96
};

// Shared with the process that started the run, which it outlives.
struct outcome {
    uint64_t trace_hash;
    uint64_t fallible_calls;
    struct tally {
        const char *name;
        uint64_t count;
    } tallies[MAX_TALLIES]; // over all runs
};

extern struct outcome *outcome;

void trace_start(uint64_t seed, bool is_verbose);

uint64_t draw_below(uint64_t limit);
uint64_t draw_between(uint64_t least, uint64_t most);

// About as likely in each power of two, as delays are.
uint64_t draw_scaled(uint64_t least, uint64_t most);
bool one_in(uint64_t count);

// These two go into the hash, so they must not be given addresses or descriptors.
void trace_value(uint64_t value);
PRINTF_LIKE(1) void note(const char *format, ...);

// Counts towards the summary, which shows what the runs have reached. `name` is a literal.
void tally(const char *name, uint64_t count);

PRINTF_LIKE(1) __attribute__((noreturn)) void fail_run(const char *format, ...);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail_run(__VA_ARGS__))

#endif
