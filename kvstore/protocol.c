#include "kvstore/protocol.h"

#include "base/digest.h"

struct origin origin_of(const char *tenant, const char *salt)
{
    struct origin origin;
    struct hasher hasher = hasher_start("kvferry tenant 1");
    hasher_add_text(&hasher, tenant);
    kvf_digest tenant_digest = hasher_finish(&hasher);
    memcpy(&origin.tenant, &tenant_digest, sizeof origin.tenant);

    hasher = hasher_start("kvferry salt 1");
    hasher_add_text(&hasher, tenant);
    hasher_add_text(&hasher, salt);
    origin.salt = hasher_finish(&hasher);
    return origin;
}

kvf_digest purge_target_of_tenant(uint64_t tenant)
{
    kvf_digest target = {0};
    memcpy(&target, &tenant, sizeof tenant);
    return target;
}
