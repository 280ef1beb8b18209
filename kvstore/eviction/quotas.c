#include "kvstore/eviction/quotas.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "kvstore/protocol.h"

static kvf_status add_quota(struct quotas *quotas, const char *item)
{
    const char *sign = strrchr(item, '=');
    size_t digit_count = sign ? strspn(sign + 1, "0123456789") : 0;
    if (digit_count == 0 || strcmp(sign + 1 + digit_count, "%") != 0 ||
        strtoull(sign + 1, NULL, 10) > 100) {
        return FAIL(KVF_INVALID, "--quota is '%s', and must be like alice=25%%, with at most 100%%",
                    item);
    }
    char *name = strndup(item, (size_t)(sign - item));
    TRY(name ? KVF_OK : FAIL_NO_MEMORY());
    uint64_t tenant = origin_of(name, NULL).tenant;
    free(name);
    if (quotas_party_of(quotas, tenant) != 0) {
        return FAIL(KVF_INVALID, "--quota names the tenant of '%s' twice", item);
    }
    quotas->tenants[quotas->count] = tenant;
    quotas->percents[quotas->count++] = (uint32_t)strtoull(sign + 1, NULL, 10);
    return KVF_OK;
}

kvf_status quotas_read(const struct text_list *items, struct quotas *quotas)
{
    quotas->count = 0;
    for (size_t i = 0; i < items->count; i++) {
        TRY(add_quota(quotas, items->items[i]));
    }
    return KVF_OK;
}

uint8_t quotas_party_of(const struct quotas *quotas, uint64_t tenant)
{
    for (uint32_t i = 0; i < quotas->count; i++) {
        if (quotas->tenants[i] == tenant) {
            return (uint8_t)(i + 1);
        }
    }
    return 0;
}

uint64_t quotas_exceeded(const struct quotas *quotas, const uint64_t *party_pages,
                         uint64_t tier_pages)
{
    uint64_t parties = 0;
    for (uint32_t i = 0; i < quotas->count; i++) {
        parties |= (uint64_t)(100 * party_pages[i + 1] > quotas->percents[i] * tier_pages)
                   << (i + 1);
    }
    return parties;
}
