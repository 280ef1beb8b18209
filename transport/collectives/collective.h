// What the ranks of one engine compute together. All ranks make the same calls in the same order.
#ifndef KVFERRY_TRANSPORT_COLLECTIVES_COLLECTIVE_H
#define KVFERRY_TRANSPORT_COLLECTIVES_COLLECTIVE_H

#include "base/module.h"
#include "kernels/model/dtype.h"

enum {
    MAX_RANKS = 64,
    MEETING_BYTES_A_RANK = 1 << 20,
};

struct collective_params {
    uint32_t rank;
    uint32_t rank_count;
    void *meeting; // MEETING_BYTES_A_RANK for each rank: zeros at first, which all ranks share
};

enum collective_kind {
    COLLECTIVE_SUM,       // of all ranks' values, in place
    COLLECTIVE_GATHER,    // `values` has `count` for each rank, and each has filled in its own
    COLLECTIVE_BROADCAST, // of rank 0's values
};

struct collective;

// On the CPU all values are float32.
struct collective_call {
    struct collective *collective;
    enum collective_kind kind;
    enum dtype dtype;
    void *values;
    uint64_t count;
};

struct collective_ops {
    struct module_header header;

    // These two return NULL, or why they failed. On a GPU, it must be the thread's current one.
    const char *(*open)(const struct collective_params *params, struct collective **collective);

    // Takes a `struct collective_call`: it is a foreign_work of kernels/model/ops.h.
    const char *(*run)(const void *call, void *stream);

    // From any thread. Calls that wait for another rank end with any values, and later ones fail.
    void (*interrupt)(struct collective *collective);

    // After the device, whose graphs may refer to it.
    void (*close)(struct collective *collective);
};

// For the CPU. A GPU's table is that of the module "nccl".
const struct collective_ops *collective_ops_for_cpu(void);

#endif
