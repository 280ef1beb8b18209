#include "tools/commands/remote.h"

#include <stdlib.h>

#include "base/status.h"

enum {
    STAT_TIMEOUT_MS = 10 * 1000
};

kvf_status remote_open(const char *socket_path, kvf_client **client)
{
    kvf_client_params params = KVF_INIT(kvf_client_params, .socket_path = socket_path,
                                        .flags = KVF_CLIENT_LOOKUP_ONLY | KVF_CLIENT_REQUIRE_STORE);
    return kvf_client_open(&params, client);
}

kvf_status remote_stat(kvf_client *client, json_t **stat)
{
    char *text = NULL;
    TRY(kvf_client_stat(client, STAT_TIMEOUT_MS, &text));
    json_error_t error;
    *stat = json_loads(text, 0, &error);
    free(text);
    return *stat ? KVF_OK : FAIL(KVF_IO_ERROR, "the store's reply is no JSON: %s", error.text);
}

uint64_t stat_number(const json_t *object, const char *name, const char *part)
{
    const json_t *value = json_object_get(object, name);
    return (uint64_t)json_integer_value(part ? json_object_get(value, part) : value);
}

const char *stat_text(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}
