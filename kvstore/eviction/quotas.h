// Tenants' shares of each tier. One that has more than its share gives way first when the tier is
// full; until then it may use the room that nobody else does.
#ifndef KVFERRY_KVSTORE_EVICTION_QUOTAS_H
#define KVFERRY_KVSTORE_EVICTION_QUOTAS_H

#include "base/options.h"

// Party 0 has all the tenants without a quota, and party N the one with quota N - 1.
struct quotas {
    uint32_t count;
    uint64_t tenants[MAX_LIST_ITEMS];
    uint32_t percents[MAX_LIST_ITEMS];
};

// Each item is TENANT=PERCENT%.
kvf_status quotas_read(const struct text_list *items, struct quotas *quotas);

uint8_t quotas_party_of(const struct quotas *quotas, uint64_t tenant);

// A bit for each party whose pages are more than its share.
uint64_t quotas_exceeded(const struct quotas *quotas, const uint64_t *party_pages,
                         uint64_t tier_pages);

#endif
