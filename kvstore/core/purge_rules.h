// The memory of purges. A rule says that what its target names is void if it is of an earlier
// generation, whether it turns up in a store in flight or in a drive's index.
#ifndef KVFERRY_KVSTORE_CORE_PURGE_RULES_H
#define KVFERRY_KVSTORE_CORE_PURGE_RULES_H

#include "base/buffer.h"
#include "kvstore/protocol.h"

// Also a disk record.
struct purge_rule {
    kvf_digest target;
    uint64_t generation;
    // What the last purge of this target for the whole cluster had on the node that began it, or 0.
    // Nodes compare rules by this, as each gives a purge a generation of its own.
    uint64_t shared_generation;
};

struct purge_rules {
    struct buffer sorted; // of purge_rule, by target
    uint64_t generation;  // the highest
};

uint64_t purge_next_generation(const struct purge_rules *rules);

// The rule with just this target, or NULL. It is valid until one is added.
const struct purge_rule *purge_rules_find(const struct purge_rules *rules,
                                          const kvf_digest *target);

// Keeps the higher generations of two rules with one target.
kvf_status purge_rules_add(struct purge_rules *rules, const struct purge_rule *rule);

// The generation of the last purge that selected such a chunk, or 0.
uint64_t purge_rules_latest(const struct purge_rules *rules, const kvf_digest *namespace_id,
                            const struct origin *origin);

#endif
