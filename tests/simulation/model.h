// What the engines have been told, and so what the stores owe them. It knows nothing of tiers or
// eviction: any load may miss, except where this says otherwise.
#ifndef KVFERRY_TESTS_SIMULATION_MODEL_H
#define KVFERRY_TESTS_SIMULATION_MODEL_H

#include "tests/simulation/texts.h"

// A store process begins, which without a disk knows of no earlier purge.
void model_server_starts(uint32_t machine);

// Returns the stamp for its KV. It counts as submitted once the calls have returned.
uint32_t model_begin_store(const struct text *text);
void model_store_submitted(uint32_t stamp);

enum purge_scope {
    PURGE_ALL,
    PURGE_MODEL,
    PURGE_TENANT,
    PURGE_SALT,
    PURGE_SCOPES
};

struct purge;

// Of the texts that agree with `example` in that scope.
struct purge *model_begin_purge(enum purge_scope scope, const struct text *example);

// `missed_machines` has a bit for each that did not confirm it.
void model_confirm_purge(struct purge *purge, uint32_t missed_machines);

// Fails the run if a load that began then, on that machine, should not have got KV of this stamp.
void model_check_served(uint32_t stamp, uint32_t machine, uint64_t began_ns);

// A flush has confirmed the store of this stamp.
void model_confirm_flush(uint32_t stamp, uint32_t machine);

// Gives in turn the texts that a machine's disk must still have. `*stamp` starts as 0.
const struct text *model_next_durable(uint32_t machine, uint32_t *stamp);

// Times a call. What its process spends frozen does not count.
struct stopwatch {
    uint64_t began_ns;
    uint64_t frozen_ns;
};

struct stopwatch stopwatch_start(void);
void stopwatch_check(struct stopwatch stopwatch, uint64_t timeout_ms, const char *call);

#endif
