#include "tools/commands/flags.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/status.h"

kvf_status check_range(const char *flag, uint64_t value, uint64_t least, uint64_t most)
{
    if (value < least || value > most) {
        return FAIL(KVF_INVALID, "--%s must be from %" PRIu64 " to %" PRIu64, flag, least, most);
    }
    return KVF_OK;
}

struct listen_address listen_address(const char *host, uint16_t port)
{
    struct listen_address address;
    bool is_bare_ipv6 = strchr(host, ':') && host[0] != '[';
    snprintf(address.text, sizeof address.text, is_bare_ipv6 ? "[%s]:%u" : "%s:%u", host, port);
    return address;
}
