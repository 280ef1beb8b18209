// The program that is a store, with flags that the seed draws.
#include "base/files.h"
#include "kvstore/server.h"
#include "tests/simulation/model.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

// Below what the flags allow, so that a few requests fill it: half of it is for the index.
#define SMALL_DRIVE_BYTES (2 * MIB)
#define AMPLE_DRIVE_BYTES (128 * MIB)

static void configure(const struct node *node, struct store_config *config)
{
    static const char *const drives[MAX_MACHINES][MAX_DRIVES_OF_A_NODE] = {
        {"a1", "a2"}, {"b1", "b2"}, {"c1", "c2"}};
    config->ram_bytes = node->ram_bytes;
    config->handoff_bytes = node->ram_bytes / 2;
    for (uint32_t i = 0; i < node->drive_count; i++) {
        config->disks.items[config->disks.count++] = drives[node->store.machine][i];
        config->disk_bytes += world.has_ample_disks ? AMPLE_DRIVE_BYTES : SMALL_DRIVE_BYTES;
    }
    config->cluster.listen_address = world.node_count > 1 ? node->address : NULL;
}

bool run_store(void *service)
{
    uint32_t machine = ((const struct service *)service)->machine;
    const struct node *node = &world.nodes[machine];
    model_server_starts(machine);
    const char *const flags[] = {
        "--ram=1MiB",
        "--flush-timeout-ms=2000",
        one_in(2) ? "--stall-timeout-ms=100" : "--stall-timeout-ms=2000",
        one_in(2) ? "--peer-stall-ms=1000" : "--peer-stall-ms=5000",
        one_in(4) ? "--eviction=lru" : "--eviction=learned",
        one_in(4) ? "--compression=off" : "--compression=on",
        NULL,
    };
    struct store_config config;
    REQUIRE(store_config_read(flags, node->socket_path, &config) == KVF_OK, "%s", kvf_last_error());
    configure(node, &config);
    struct path peers = path_format("%s,%s,%s", world.nodes[0].address, world.nodes[1].address,
                                    world.nodes[2].address);
    config.cluster.peers = peers.text;

    struct server *server = NULL;
    if (server_start(&config, &server) != KVF_OK) {
        REQUIRE(!world.is_settled, "the store does not start: %s", kvf_last_error());
        note("cannot start");
        tally("stores that failed to start", 1);
        return true;
    }
    while (!this_process()->must_stop) {
        thread_wait(this_process(), NO_DEADLINE);
    }
    kvf_status status = server_stop(server);
    REQUIRE(status != KVF_TIMEOUT || !world.is_settled, "it does not stop: %s", kvf_last_error());
    return status != KVF_TIMEOUT; // after which it may have left a stalled drive's threads behind
}
