// What the commands share in reading their flags.
#ifndef KVFERRY_TOOLS_COMMANDS_FLAGS_H
#define KVFERRY_TOOLS_COMMANDS_FLAGS_H

#include "kvferry.h"

// `flag` has no "--" in front.
kvf_status check_range(const char *flag, uint64_t value, uint64_t least, uint64_t most);

struct listen_address {
    char text[320];
};

// --host and --port, as http_open takes them.
struct listen_address listen_address(const char *host, uint16_t port);

#endif
