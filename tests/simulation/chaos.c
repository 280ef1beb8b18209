// What happens to whole processes, machines and links.
#include "tests/simulation/os/disks.h"
#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/network.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

#define LONGEST_TROUBLE_NS (16 * NS_PER_SECOND)

static void announce(const char *event, const struct service *service)
{
    note("%s: %s", event, service->name);
    tally(event, 1);
}

static struct service *draw_service(struct node *node)
{
    return node->engine_count == 0 || one_in(2) ? &node->store
                                                : &node->engines[draw_below(node->engine_count)];
}

void cut_power(struct node *node)
{
    announce("chaos: power cut", &node->store);
    network_lose_power(node->store.machine);
    process_kill(node->store.process);
    for (uint32_t i = 0; i < node->engine_count; i++) {
        process_kill(node->engines[i].process);
    }
    disks_lose_power(node->store.machine);
}

static void kill_one(struct node *node)
{
    struct service *service = draw_service(node);
    announce("chaos: kill", service);
    process_kill(service->process);
}

static void stop_one(struct node *node)
{
    struct service *service = draw_service(node);
    announce("chaos: stop", service);
    process_ask_to_stop(service->process);
}

static void freeze_one(struct node *node)
{
    struct service *service = draw_service(node);
    announce("chaos: freeze", service);
    process_freeze(service->process, draw_scaled(10 * NS_PER_MS, LONGEST_TROUBLE_NS));
}

// Each way of each of its links is cut or not.
static void partition(struct node *node)
{
    announce("chaos: partition", &node->store);
    uint32_t machine = node->store.machine;
    uint64_t duration_ns = draw_scaled(100 * NS_PER_MS, 2 * LONGEST_TROUBLE_NS);
    for (uint32_t other = 0; other < world.node_count; other++) {
        if (other != machine && !one_in(4)) {
            network_cut(machine, other, duration_ns);
        }
        if (other != machine && !one_in(4)) {
            network_cut(other, machine, duration_ns);
        }
    }
}

// A moment picked by the clock would nearly always find the machine idle. So this waits for it to
// be writing, syncing, sending or reading a peer, which also catches it as it recovers.
static void await_busy_moment(const struct node *node)
{
    static const enum fault places[] = {FAULT_WRITE, FAULT_SYNC, FAULT_READ, FAULT_RESET,
                                        FAULT_BULK_STALL};
    enum fault place = places[draw_below(COUNT_OF(places))];
    faults_await_place(node->store.machine, place, draw_scaled(1, 8),
                       now_ns + 2 * world.longest_pause_ns + 100 * NS_PER_MS);
    thread_sleep(draw_scaled(1, NS_PER_MS) - 1);
}

// Takes a store at its word, the moment that it has confirmed a flush or a purge.
static void *test_confirmations(void *argument)
{
    struct node *node = argument;
    while (thread_wait(&node->confirmation, NO_DEADLINE) && world.requests_left > 0) {
        if (one_in(4)) {
            cut_power(node);
        }
    }
    return NULL;
}

void chaos_run(void)
{
    static void (*const events[])(struct node *) = {cut_power, cut_power,  kill_one,
                                                    stop_one,  freeze_one, partition};
    uint64_t most_requests_between = draw_scaled(world.requests_left / 8 + 1, world.requests_left);
    struct node *node = &world.nodes[draw_below(world.node_count)];
    if (one_in(2)) {
        thread_spawn(this_process(), test_confirmations, node);
    }
    while (world.requests_left > 0) {
        // Now and then it strikes the same machine again at once.
        if (!one_in(4)) {
            uint64_t goal = world.requests_left - draw_between(1, most_requests_between);
            while (world.requests_left > 0 && (int64_t)(world.requests_left - goal) > 0) {
                thread_wait(&world.requests_left, NO_DEADLINE);
            }
            node = &world.nodes[draw_below(world.node_count)];
        }
        await_busy_moment(node);
        events[draw_below(COUNT_OF(events))](node);
    }
}
