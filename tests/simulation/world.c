#include "tests/simulation/world.h"

#include <stdio.h>
#include <unistd.h>

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

enum {
    FIRST_PORT = 7400
};

struct world world;

static void describe_service(struct service *service, const char *kind, uint32_t machine,
                             program *run)
{
    *service = (struct service){.machine = machine, .run = run};
    snprintf(service->name, sizeof service->name, "%c/%s", 'a' + machine, kind);
}

static void draw_node(struct node *node, uint32_t machine)
{
    snprintf(node->socket_path, sizeof node->socket_path, "%c.socket", 'a' + machine);
    snprintf(node->address, sizeof node->address, "127.0.0.1:%u", FIRST_PORT + machine);
    node->drive_count = one_in(world.flush_odds) ? 2 : (uint32_t)draw_below(3);
    node->engine_count = machine > 0 && one_in(4) ? 0 : 1 + one_in(2);
    node->ram_bytes = draw_scaled(3, 16) * 64 * KIB;
    describe_service(&node->store, "store", machine, run_store);
    for (uint32_t i = 0; i < node->engine_count; i++) {
        describe_service(&node->engines[i], i == 0 ? "engine1" : "engine2", machine, run_engine);
    }
    note("%s has %u drives, %lu KiB of RAM and %u engines", node->store.name, node->drive_count,
         node->ram_bytes / KIB, node->engine_count);
}

static void draw_world(void)
{
    world.node_count = (uint32_t)draw_between(1, MAX_MACHINES);
    world.has_ample_disks = one_in(2);
    world.topic_count = (uint32_t)draw_scaled(2, 64);
    world.purge_odds = one_in(6) ? UINT32_MAX : (uint32_t)draw_scaled(6, 96);
    world.longest_pause_ns = draw_scaled(20 * NS_PER_MS, 2 * NS_PER_SECOND);
    world.requests_left = draw_between(30, 150);
    world.flush_odds = 8;
    // Eviction and purges excuse a loss, so it takes worlds without them to try what a flush says.
    if (one_in(4)) {
        world.node_count = (uint32_t)draw_between(1, 2);
        world.has_ample_disks = true;
        world.purge_odds = UINT32_MAX;
        world.flush_odds = 2;
    }
    for (uint32_t i = 0; i < world.node_count; i++) {
        draw_node(&world.nodes[i], i);
    }
}

static bool direct(void *argument)
{
    const struct run_settings *settings = argument;
    draw_world();
    world.requests_left = settings->request_count ? settings->request_count : world.requests_left;
    if (settings->failing_call > 0) {
        faults_start_at_call(settings->failing_call);
    } else {
        faults_start_at_random();
    }
    for (struct node *node = world.nodes; node < world.nodes + world.node_count; node++) {
        service_start(&node->store);
    }
    thread_sleep(draw_below(200 * NS_PER_MS));
    for (struct node *node = world.nodes; node < world.nodes + world.node_count; node++) {
        for (uint32_t i = 0; i < node->engine_count; i++) {
            service_start(&node->engines[i]);
        }
    }
    chaos_run();
    faults_stop();
    audit_run();
    _exit(0);
}

void world_run(const struct run_settings *settings)
{
    trace_start(settings->seed, settings->is_verbose);
    process_start("world", NO_MACHINE, direct, (void *)settings);
    threads_run();
}
