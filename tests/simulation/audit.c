// What must hold once the faults have stopped.
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "tests/simulation/model.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/transfers.h"
#include "tests/simulation/world.h"

// Longer than a partition, a request, a lease and a peer's pause in a row.
#define SETTLING_NS (120 * NS_PER_SECOND)
#define RESTART_NS (30 * NS_PER_SECOND)
#define HINT_NS (10 * NS_PER_MS)

enum {
    SAMPLED_TEXTS = 4
};

#define FOR_EACH_NODE(node)                                                                        \
    for ((node) = world.nodes; (node) < world.nodes + world.node_count; (node)++)

static kvf_namespace *spaces[MODELS];

static struct caller *connect_to(const struct node *node)
{
    kvf_client_params params = KVF_INIT(kvf_client_params, .socket_path = node->socket_path,
                                        .flags = KVF_CLIENT_REQUIRE_STORE, .host_threads = 1);
    kvf_client *client = NULL;
    REQUIRE(kvf_client_open(&params, &client) == KVF_OK, "%s", kvf_last_error());
    return caller_new(client, node->store.machine, spaces);
}

static json_t *state_of(const struct caller *caller)
{
    char *text = NULL;
    REQUIRE(kvf_client_stat(caller->client, AMPLE_TIMEOUT_MS, &text) == KVF_OK, "%s",
            kvf_last_error());
    json_t *state = json_loads(text, 0, NULL);
    free(text);
    return state;
}

// Over its labels, if it has any.
static uint64_t total_of(json_t *state, const char *name)
{
    json_t *figure = json_object_get(state, name);
    REQUIRE(figure, "stat has no '%s'", name);
    json_int_t total = json_integer_value(figure);
    const char *label;
    json_t *part;
    json_object_foreach(figure, label, part) {
        total += json_integer_value(part);
    }
    return (uint64_t)total;
}

static void require_zeros(const struct caller *caller, const char *const *names)
{
    json_t *state = state_of(caller);
    for (; *names; names++) {
        uint64_t total = total_of(state, *names);
        REQUIRE(total == 0, "%s is left with %s at %lu", world.nodes[caller->machine].store.name,
                *names, total);
    }
    json_decref(state);
}

// With the engines still connected, since a store cleans up after those that leave.
static void require_idle(const struct caller *caller)
{
    require_zeros(caller, (const char *const[]){"transfers", "quarantined_bytes", "pins", "leases",
                                                "takes", "handoff_bytes", "queued_chunks", NULL});
    json_t *state = state_of(caller);
    tally("chunks evicted", total_of(state, "evictions"));
    tally("chunks that a spare took", total_of(state, "peer_offered_chunks"));
    json_decref(state);
}

static void require_sharing(struct caller *const *callers)
{
    for (uint32_t holder = 0; holder < world.node_count; holder++) {
        struct text text = text_draw_fresh();
        caller_take_text(callers[holder], &text);
        caller_require_store(callers[holder], "long after the storm");
        for (uint32_t i = 1; i < world.node_count; i++) {
            struct caller *reader = callers[(holder + i) % world.node_count];
            thread_sleep(HINT_NS);
            caller_take_text(reader, &text);
            caller_require_hit(reader, 0, "from a peer, long after the storm");
        }
    }
}

static void restart_stores(void)
{
    struct node *node;
    FOR_EACH_NODE(node) {
        if (one_in(4)) {
            process_ask_to_stop(node->store.process);
        } else {
            cut_power(node);
        }
    }
    thread_sleep(RESTART_NS);
}

static void require_durable(struct caller *caller)
{
    uint32_t stamp = 0;
    for (const struct text *text; (text = model_next_durable(caller->machine, &stamp));) {
        note("store %u was flushed", stamp);
        caller_take_text(caller, text);
        caller_require_hit(caller, KVF_LOOKUP_LOCAL, "after a flush and a restart");
        tally("flushed texts found after a restart", 1);
    }
}

// Whatever has survived must be right too, and not purged.
static void sample(struct caller *caller)
{
    for (int i = 0; i < SAMPLED_TEXTS; i++) {
        struct text text = text_draw();
        caller_take_text(caller, &text);
        kvf_match match = caller_look_up(caller, AMPLE_TIMEOUT_MS, 0);
        if (match.tokens > 0) {
            caller_load(caller, &(struct transfer){.end_token = match.tokens,
                                                   .stored_tokens = match.stored_tokens,
                                                   .timeout_ms = AMPLE_TIMEOUT_MS});
        }
    }
}

// A pin that was never taken back keeps its chunk's room even now.
static void require_empty_after_purge(struct caller *const *callers)
{
    kvf_client_purge(callers[0]->client, &KVF_INIT(kvf_purge_params, .all = true), NULL);
    thread_sleep(RESTART_NS);
    for (uint32_t i = 0; i < world.node_count; i++) {
        require_zeros(callers[i], (const char *const[]){"chunks", "shards", "used_bytes", NULL});
    }
}

static void stop_engines(void)
{
    struct node *node;
    FOR_EACH_NODE(node) {
        for (uint32_t i = 0; i < node->engine_count; i++) {
            service_stop(&node->engines[i]);
        }
    }
}

void audit_run(void)
{
    note("the faults stop");
    thread_sleep(SETTLING_NS);
    world.is_settled = true;
    for (uint32_t i = 0; i < MODELS; i++) {
        spaces[i] = namespace_of_model(i);
    }
    struct caller *callers[MAX_MACHINES] = {NULL};
    uint32_t count = world.node_count;
    ASSERT(count > 0);
    for (uint32_t i = 0; i < count; i++) {
        callers[i] = connect_to(&world.nodes[i]);
    }
    thread_sleep(RESTART_NS); // any event lets a store try again to offer chunks to a spare
    for (uint32_t i = 0; i < count; i++) {
        require_idle(callers[i]);
    }
    stop_engines();
    require_sharing(callers);

    // A restart would hide what the storm has leaked, so not every world has one.
    bool restarts = !one_in(3);
    if (restarts) {
        restart_stores();
    }
    for (uint32_t i = 0; i < count; i++) {
        if (restarts) {
            require_durable(callers[i]);
        }
        sample(callers[i]);
    }
    require_empty_after_purge(callers);
    for (uint32_t i = 0; i < count; i++) {
        service_stop(&world.nodes[i].store);
    }
}
