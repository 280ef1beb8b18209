#include <malloc.h>
#include <signal.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "kvstore/server.h"
#include "tools/commands.h"

// Once a large block is freed, glibc serves such blocks from its heap, where the buffers of lost
// peers stay resident. Fixed thresholds give them back.
static void keep_heap_small(void)
{
    mallopt(M_MMAP_THRESHOLD, (int)MIB);
    mallopt(M_TRIM_THRESHOLD, (int)(2 * MIB));
}

static kvf_status serve(const struct store_config *config)
{
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    sigprocmask(SIG_BLOCK, &stops, NULL);
    prepare_to_serve();
    keep_heap_small();

    struct server *server = NULL;
    TRY(server_start(config, &server));
    int received = 0;
    sigwait(&stops, &received);
    LOG_INFO("stopping%s", config->disks.count > 0 ? ": writing out what the disk lacks" : "");
    sigprocmask(SIG_UNBLOCK, &stops, NULL); // a second signal ends the process at once
    return server_stop(server);
}

static kvf_status run_store(const char *const *arguments)
{
    struct store_config config;
    kvf_status status = store_config_read(arguments, NULL, &config);
    status = status == KVF_OK ? serve(&config) : status;
    store_config_free(&config);
    return status;
}

const struct command store_command = {
    "store",
    "--socket PATH [FLAGS]",
    "Serve this node's RAM and disk tiers",
    store_flags,
    "Sizes take 8G or 8GiB (powers of 1024), 8GB (powers of 1000), 1.5t and the like.\n",
    run_store,
};
