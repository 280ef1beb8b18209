#include "connectors/client/client.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/params.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/transfer/mover.h"

// A lane then holds a chunk of 32 MiB, with its shards' directories.
#define DEFAULT_STAGING_BYTES (272 * MIB)
#define MIN_STAGING_BYTES (8 * MIB)

enum {
    DEFAULT_HOST_THREADS = 8,
    KNOWN_FLAGS =
        KVF_CLIENT_LOOKUP_ONLY | KVF_CLIENT_EMBED | KVF_CLIENT_REQUIRE_STORE | KVF_CLIENT_WATCH,
};

static kvf_status check_params(const kvf_client_params *params)
{
    TRY(params_check_flags(params->flags, KNOWN_FLAGS));
    if (params->store_flags && !(params->flags & KVF_CLIENT_EMBED)) {
        return FAIL(KVF_INVALID, "store_flags are for an embedded store: set KVF_CLIENT_EMBED");
    }
    if (params->host_threads > MAX_MOVER_THREADS) {
        return FAIL(KVF_INVALID, "host_threads is %u, and the most is %d", params->host_threads,
                    MAX_MOVER_THREADS);
    }
    if (params->staging_bytes > 0 && params->staging_bytes < MIN_STAGING_BYTES) {
        return FAIL(KVF_INVALID, "staging_bytes must be at least 8 MiB");
    }
    return KVF_OK;
}

// The flags are kept, since this client may come to host the store long after the call.
static kvf_status read_store_flags(kvf_client *client, const char *const *flags)
{
    size_t count = 0;
    while (flags && flags[count]) {
        count++;
    }
    client->store_arguments = calloc(count + 1, sizeof *client->store_arguments);
    TRY(client->store_arguments ? KVF_OK : FAIL_NO_MEMORY());
    for (size_t i = 0; i < count; i++) {
        client->store_arguments[i] = strdup(flags[i]);
        TRY(client->store_arguments[i] ? KVF_OK : FAIL_NO_MEMORY());
    }
    return store_config_read((const char *const *)client->store_arguments, client->address.sun_path,
                             &client->store_config);
}

static kvf_status start(kvf_client *client, const kvf_client_params *params)
{
    TRY(wire_address(params->socket_path ? params->socket_path : getenv("KVFERRY_SOCKET"),
                     &client->address));
    if (client->flags & KVF_CLIENT_EMBED) {
        TRY(read_store_flags(client, params->store_flags));
    }
    client->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->wakeup_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make an eventfd: %s", error_text(errno));
    }
    return link_start(client);
}

kvf_status kvf_client_open(const kvf_client_params *params, kvf_client **opened)
{
    kvf_client_params own;
    TRY(PARAMS_READ(&own, params));
    TRY(check_params(&own));
    kvf_client *client = malloc(sizeof *client);
    if (!client) {
        return FAIL_NO_MEMORY();
    }
    uint32_t processors = machine_processor_count();
    *client = (kvf_client){
        .flags = own.flags,
        .host_threads = own.host_threads ? own.host_threads : MIN(processors, DEFAULT_HOST_THREADS),
        .staging_bytes = own.staging_bytes ? own.staging_bytes : DEFAULT_STAGING_BYTES,
        .wakeup_fd = -1,
        .socket_fd = -1,
        .registration = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .mapping.has_work = PTHREAD_COND_INITIALIZER,
    };
    TAILQ_INIT(&client->ops);
    TAILQ_INIT(&client->awaited);
    for (size_t i = 0; i < KV_DIRECTIONS; i++) {
        TAILQ_INIT(&client->windows[i].asking);
    }
    kvf_status status = start(client, &own);
    if (status != KVF_OK) {
        kvf_client_close(client);
        return status;
    }
    *opened = client;
    return KVF_OK;
}

void kvf_client_close(kvf_client *client)
{
    if (!client) {
        return;
    }
    link_stop(client);
    movers_close(client);
    for (size_t i = 0; client->store_arguments && client->store_arguments[i]; i++) {
        free(client->store_arguments[i]);
    }
    free(client->store_arguments);
    store_config_free(&client->store_config);
    close_fd(&client->wakeup_fd);
    buffer_free(&client->input);
    buffer_free(&client->output);
    buffer_free(&client->changes);
    free(client);
}

bool kvf_client_connected(kvf_client *client)
{
    pthread_mutex_lock(&client->lock);
    bool connected = client->connected;
    pthread_mutex_unlock(&client->lock);
    return connected;
}

void client_note_purges(kvf_client *client)
{
    if (client->connected && client->mapping.memory) {
        uint64_t generation = mapping_generation(&client->mapping);
        client->purge_mark = MAX(client->purge_mark, generation);
    }
}

uint64_t kvf_client_purge_mark(kvf_client *client)
{
    pthread_mutex_lock(&client->lock);
    client_note_purges(client);
    uint64_t mark = client->purge_mark;
    pthread_mutex_unlock(&client->lock);
    return mark;
}

static kvf_status readiness(const kvf_client *client)
{
    if (!client->connected) {
        return link_status(client);
    }
    return mapping_is_ready(&client->mapping)
               ? KVF_OK
               : FAIL(KVF_TIMEOUT, "the RAM tier is still being pinned");
}

kvf_status kvf_client_wait_ready(kvf_client *client, uint32_t timeout_ms)
{
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    pthread_mutex_lock(&client->lock);
    while (readiness(client) != KVF_OK &&
           condition_wait_until(&client->changed, &client->lock, deadline_ns)) {
    }
    kvf_status status = readiness(client);
    pthread_mutex_unlock(&client->lock);
    return status;
}
