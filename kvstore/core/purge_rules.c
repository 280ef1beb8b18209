#include "kvstore/core/purge_rules.h"

#include <string.h>

#include "base/clock.h"
#include "base/status.h"

// The rule of that target, or NULL. Either way `*position` is where it belongs.
static struct purge_rule *find(const struct purge_rules *rules, const kvf_digest *target,
                               size_t *position)
{
    struct purge_rule *sorted = rules->sorted.data;
    size_t low = 0;
    size_t high = BUFFER_COUNT(rules->sorted, struct purge_rule);
    while (low < high) {
        *position = (low + high) / 2;
        int order = memcmp(&sorted[*position].target, target, sizeof *target);
        if (order == 0) {
            return &sorted[*position];
        }
        low = order < 0 ? *position + 1 : low;
        high = order < 0 ? high : *position;
    }
    *position = low;
    return NULL;
}

kvf_status purge_rules_add(struct purge_rules *rules, const struct purge_rule *rule)
{
    size_t position = 0;
    struct purge_rule *kept = find(rules, &rule->target, &position);
    if (!kept) {
        size_t later_count = BUFFER_COUNT(rules->sorted, struct purge_rule) - position;
        if (!buffer_extend(&rules->sorted, sizeof *rule)) {
            rules->sorted.failed = false;
            return FAIL_NO_MEMORY();
        }
        kept = (struct purge_rule *)rules->sorted.data + position;
        memmove(kept + 1, kept, later_count * sizeof *kept);
        *kept = *rule;
    }
    kept->generation = MAX(kept->generation, rule->generation);
    kept->shared_generation = MAX(kept->shared_generation, rule->shared_generation);
    rules->generation = MAX(rules->generation, rule->generation);
    return KVF_OK;
}

// The time of day keeps generations rising even when the drives that knew the last are absent.
uint64_t purge_next_generation(const struct purge_rules *rules)
{
    uint64_t now_us = clock_wall_us();
    return MAX(rules->generation + 1, now_us);
}

const struct purge_rule *purge_rules_find(const struct purge_rules *rules, const kvf_digest *target)
{
    size_t position = 0;
    return find(rules, target, &position);
}

uint64_t purge_rules_latest(const struct purge_rules *rules, const kvf_digest *namespace_id,
                            const struct origin *origin)
{
    if (rules->generation == 0) {
        return 0;
    }
    kvf_digest targets[] = {
        {{0}}, *namespace_id, origin->salt, purge_target_of_tenant(origin->tenant)};
    uint64_t latest = 0;
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        const struct purge_rule *rule = purge_rules_find(rules, &targets[i]);
        latest = rule ? MAX(latest, rule->generation) : latest;
    }
    return latest;
}
