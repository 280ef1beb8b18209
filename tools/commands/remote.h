// What the commands that talk to a running store share.
#ifndef KVFERRY_TOOLS_COMMANDS_REMOTE_H
#define KVFERRY_TOOLS_COMMANDS_REMOTE_H

#include <jansson.h>

#include "kvferry.h"

// Fails if no store answers.
kvf_status remote_open(const char *socket_path, kvf_client **client);

// What kvf_client_stat gives, parsed. The caller owns it.
kvf_status remote_stat(kvf_client *client, json_t **stat);

// `part` names a label such as "ram", or is NULL. A number that is absent is 0.
uint64_t stat_number(const json_t *object, const char *name, const char *part);

// "" if it is absent.
const char *stat_text(const json_t *object, const char *name);

#endif
