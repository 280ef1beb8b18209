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
};

struct purge_rules {
    struct buffer sorted; // of purge_rule, by target
    uint64_t generation;  // the highest
};

// A rule for the whole cluster has an odd generation.
static inline bool purge_is_shared(const struct purge_rule *rule)
{
    return rule->generation % 2 == 1;
}

uint64_t purge_next_generation(const struct purge_rules *rules, bool is_shared);

// The generation of the rule with just this target, or 0.
uint64_t purge_rules_of(const struct purge_rules *rules, const kvf_digest *target);

// Keeps the higher generation of two rules with one target.
kvf_status purge_rules_add(struct purge_rules *rules, const struct purge_rule *rule);

// The generation of the last purge that selected such a chunk, or 0.
uint64_t purge_rules_latest(const struct purge_rules *rules, const kvf_digest *namespace_id,
                            const struct origin *origin);

#endif
