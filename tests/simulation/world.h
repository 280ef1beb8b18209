// A world: up to three machines, each with a store and some engines, and what befalls them.
//
//   the storm   engines make requests, while calls fail (os/faults.c) and chaos.c does its worst
//   the calm    faults stop, and audit.c checks that all is well again and nothing is left
#ifndef KVFERRY_TESTS_SIMULATION_WORLD_H
#define KVFERRY_TESTS_SIMULATION_WORLD_H

#include "kvferry.h"
#include "tests/simulation/os/processes.h"

enum {
    MAX_ENGINES = 2, // on a machine
    MAX_DRIVES_OF_A_NODE = 2,
    NAME_BYTES = 32,
};

// A program that is started again whenever it ends, for as long as it is wanted.
struct service {
    char name[NAME_BYTES];
    uint32_t machine;
    program *run; // is given the service
    bool is_wanted;
    struct process *process;
    struct thread *supervisor;
};

struct node {
    char socket_path[NAME_BYTES];
    char address[NAME_BYTES];
    uint32_t drive_count;
    uint32_t engine_count;
    uint64_t ram_bytes;
    char confirmation; // its address is woken when a flush or a purge has been confirmed
    struct service store;
    struct service engines[MAX_ENGINES];
};

struct world {
    uint32_t node_count;
    struct node nodes[MAX_MACHINES];
    bool has_ample_disks; // that never evict
    uint32_t topic_count;
    uint32_t purge_odds; // among requests
    uint32_t flush_odds;
    uint64_t longest_pause_ns;
    uint64_t requests_left;
    bool is_settled; // the storm is long over
};

extern struct world world;

struct run_settings {
    uint64_t seed;
    uint64_t request_count; // 0 leaves it to the seed
    uint64_t failing_call;  // if not 0, no other call fails
    bool is_verbose;
};

// In an empty working directory. It exits, with 0 if the promise was kept.
__attribute__((noreturn)) void world_run(const struct run_settings *settings);

// ---- services.c ----

void service_start(struct service *service);
void service_stop(struct service *service);

// ---- store.c ----

bool run_store(void *service);

// ---- engine.c ----

bool run_engine(void *service);

// ---- chaos.c ----

// Returns when the engines have begun their last request.
void chaos_run(void);
void cut_power(struct node *node);

// ---- audit.c ----

void audit_run(void);

#endif
