// The program that is an engine: a few threads that share a client and make random requests.
#include <stdlib.h>
#include <string.h>

#include "tests/simulation/model.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/transfers.h"
#include "tests/simulation/world.h"

enum {
    MAX_CALLERS = 3,
    // A take's time starts anew with each chunk, and an early one has ten times as long.
    TAKE_TIMEOUTS = 10 * (MAX_TOKENS / CHUNK_TOKENS + 2),
    TAKE_GRACE_MS = 2000,
};

// What a router would tell the engine that decodes.
static struct notice {
    uint64_t id;
    struct text text;
    uint32_t machine;
} last_handoff;

// Each node's name, as its last give was told.
static kvf_handoff_state givers[MAX_MACHINES];

static uint32_t draw_timeout_ms(void)
{
    return (uint32_t)(one_in(8) ? draw_scaled(1, 64) : draw_between(200, AMPLE_TIMEOUT_MS));
}

static struct transfer draw_transfer(uint32_t end_token)
{
    struct transfer transfer = {.end_token = end_token};
    transfer.first_token = one_in(6) ? (uint32_t)draw_below(end_token) : 0;
    transfer.timeout_ms = draw_timeout_ms();
    transfer.is_cancelled = one_in(12);
    transfer.lacks_a_rank = one_in(12);
    return transfer;
}

static void store(struct caller *caller)
{
    struct transfer transfer = draw_transfer(caller->text.length);
    transfer.flags = one_in(2) ? KVF_TRANSFER_WAIT_FOR_ROOM : 0;
    caller_store(caller, &transfer);
}

// A flush speaks for one run of the store, and for what waited for room. A fresh text is never
// stored again, which would hide its loss.
static void store_and_flush(struct caller *caller)
{
    struct text text = one_in(2) ? text_draw_fresh() : caller->text;
    if (!caller_take_text(caller, &text)) {
        return;
    }
    const struct process *server = world.nodes[caller->machine].store.process;
    struct transfer transfer = {.end_token = caller->text.length,
                                .timeout_ms = draw_timeout_ms(),
                                .flags = KVF_TRANSFER_WAIT_FOR_ROOM};
    bool is_stored = caller_store(caller, &transfer) == KVF_OK;
    struct stopwatch stopwatch = stopwatch_start();
    kvf_status status = kvf_client_flush(caller->client, transfer.timeout_ms);
    stopwatch_check(stopwatch, transfer.timeout_ms, "a flush");
    note("flush after store %u: %s", transfer.stamp, kvf_status_name(status));
    if (is_stored && status == KVF_OK && server == world.nodes[caller->machine].store.process) {
        model_confirm_flush(transfer.stamp, caller->machine);
        threads_wake_all(&world.nodes[caller->machine].confirmation);
    }
}

// Now and then it loads what the lookup did not find, as if that had just been evicted.
static void load(struct caller *caller)
{
    kvf_match match = caller_look_up(caller, draw_timeout_ms(), one_in(8) ? KVF_LOOKUP_LOCAL : 0);
    if (one_in(8)) {
        match.tokens = match.stored_tokens = caller->text.length;
    }
    if (match.tokens > 0) {
        struct transfer transfer = draw_transfer(match.tokens);
        transfer.stored_tokens = match.stored_tokens;
        transfer.flags = one_in(4) ? KVF_TRANSFER_BY_LAYER : 0;
        caller_load(caller, &transfer);
    }
}

static void prefetch_and_load(struct caller *caller)
{
    kvf_prefetch(caller->client, caller->prompt, NULL);
    thread_sleep(draw_scaled(NS_PER_US, 10 * NS_PER_MS));
    load(caller);
}

static void hold_and_load(struct caller *caller)
{
    static uint64_t last_id;
    kvf_hold_params params =
        KVF_INIT(kvf_hold_params, .id = ++last_id, .end_token = caller->text.length,
                 .timeout_ms = draw_timeout_ms());
    struct stopwatch stopwatch = stopwatch_start();
    kvf_status status = kvf_hold(caller->client, caller->prompt, &params);
    stopwatch_check(stopwatch, params.timeout_ms, "a hold");
    note("hold: %s", kvf_status_name(status));
    load(caller);
    if (status == KVF_OK) {
        kvf_unhold(caller->client, params.id);
    }
}

static void ask_for_state(struct caller *caller)
{
    char *json = NULL;
    uint32_t timeout_ms = draw_timeout_ms();
    struct stopwatch stopwatch = stopwatch_start();
    kvf_client_stat(caller->client, timeout_ms, &json);
    stopwatch_check(stopwatch, timeout_ms, "a stat");
    free(json);
    for (kvf_change change = {.size = sizeof change};
         kvf_client_next_change(caller->client, &change) == KVF_OK;) {
    }
}

static void give(struct caller *caller)
{
    last_handoff = (struct notice){last_handoff.id + 1, caller->text, caller->machine};
    kvf_handoff_params params = KVF_INIT(kvf_handoff_params, .id = last_handoff.id,
                                         .prompt = caller->prompt, .timeout_ms = draw_timeout_ms());
    params.flags = one_in(4) ? KVF_HANDOFF_NO_WAIT : 0;
    struct stopwatch stopwatch = stopwatch_start();
    kvf_handoff *handoff = NULL;
    kvf_status status = kvf_give(caller->client, &params, &handoff);
    status = status == KVF_OK ? kvf_handoff_wait(handoff) : status;
    stopwatch_check(stopwatch, 2 * params.timeout_ms, "a give"); // for an answer, and for a lease
    note("give %lu: %s", params.id, kvf_status_name(status));
    if (status == KVF_OK) {
        kvf_handoff_state state = {.size = sizeof state};
        kvf_handoff_poll(handoff, &state);
        givers[caller->machine] = state;
        store(caller);
    }
    if (status == KVF_OK && !one_in(8)) {
        kvf_handoff_finish(handoff);
    }
    kvf_handoff_free(handoff);
}

static void take(struct caller *caller)
{
    struct notice notice = last_handoff;
    if (notice.id == 0 || !caller_take_text(caller, &notice.text)) {
        return;
    }
    const char *node = givers[notice.machine].node;
    kvf_handoff_params params = KVF_INIT(kvf_handoff_params, .id = notice.id, .node = node,
                                         .prompt = caller->prompt, .timeout_ms = draw_timeout_ms());
    params.flags = one_in(2) ? KVF_HANDOFF_EARLY : 0;
    struct stopwatch stopwatch = stopwatch_start();
    kvf_handoff *handoff = NULL;
    kvf_status status = kvf_take(caller->client, &params, &handoff);
    status = status == KVF_OK && !one_in(8) ? kvf_handoff_wait(handoff) : KVF_CANCELLED;
    stopwatch_check(stopwatch, TAKE_TIMEOUTS * params.timeout_ms + TAKE_GRACE_MS, "a take");
    note("take %lu: %s", params.id, kvf_status_name(status));
    tally("hand-offs taken", status == KVF_OK);
    load(caller);
    kvf_handoff_free(handoff);
}

static uint32_t machines_in(const char *addresses)
{
    uint32_t machines = 0;
    for (uint32_t i = 0; addresses && i < world.node_count; i++) {
        machines |= (uint32_t)(strstr(addresses, world.nodes[i].address) != NULL) << i;
    }
    return machines;
}

static void purge(struct caller *caller)
{
    enum purge_scope scope = (enum purge_scope)draw_below(PURGE_SCOPES);
    kvf_digest namespace_id;
    kvf_namespace_id(caller->spaces[caller->text.model], &namespace_id);
    char *missed = NULL;
    kvf_purge_params params =
        KVF_INIT(kvf_purge_params, .all = scope == PURGE_ALL,
                 .namespace_id = scope == PURGE_MODEL ? &namespace_id : NULL,
                 .tenant = scope >= PURGE_TENANT ? text_tenant(&caller->text) : NULL,
                 .salt = scope == PURGE_SALT ? text_salt(&caller->text) : NULL,
                 .timeout_ms = draw_timeout_ms(), .missed_nodes = &missed);
    note("purge of scope %d around %s", scope, text_name(&caller->text).text);
    struct purge *record = model_begin_purge(scope, &caller->text);
    struct stopwatch stopwatch = stopwatch_start();
    kvf_status status = kvf_client_purge(caller->client, &params, NULL);
    stopwatch_check(stopwatch, params.timeout_ms, "a purge");
    note("purge: %s, missing [%s]", kvf_status_name(status), missed ? missed : "");
    if (status == KVF_OK) {
        model_confirm_purge(record, machines_in(missed));
        threads_wake_all(&world.nodes[caller->machine].confirmation);
        tally(missed ? "purges that missed a node" : "purges that reached all", 1);
    }
    free(missed);
}

static void make_request(struct caller *caller)
{
    static void (*const others[])(struct caller *) = {
        store,         store, store, load,         load, load, load, load, prefetch_and_load,
        hold_and_load, give,  take,  ask_for_state};
    if (one_in(world.purge_odds)) {
        purge(caller);
    } else if (one_in(world.flush_odds)) {
        store_and_flush(caller);
    } else {
        others[draw_below(COUNT_OF(others))](caller);
    }
}

static void *make_requests(void *argument)
{
    struct caller *caller = argument;
    while (world.requests_left > 0 && !this_process()->must_stop) {
        // Or the requests would all be spent while the store is away.
        kvf_client_wait_ready(caller->client, one_in(8) ? 0 : AMPLE_TIMEOUT_MS);
        world.requests_left -= world.requests_left > 0;
        threads_wake_all(&world.requests_left);
        struct text text = text_draw();
        if (caller_take_text(caller, &text)) {
            make_request(caller);
        }
        thread_sleep(draw_scaled(world.longest_pause_ns / 256, world.longest_pause_ns));
    }
    return NULL;
}

// An engine that has been through the storm must be served again, with no restart.
static void prove_recovery(struct caller *caller)
{
    struct text text = text_draw_fresh();
    caller_take_text(caller, &text);
    caller_require_store(caller, "long after the storm");
    caller_require_hit(caller, 0, "long after the storm");
}

static void serve(kvf_client *client, uint32_t machine, kvf_namespace *const *spaces)
{
    struct caller *callers[MAX_CALLERS];
    struct thread *threads[MAX_CALLERS];
    uint64_t count = draw_between(1, MAX_CALLERS);
    for (uint64_t i = 0; i < count; i++) {
        callers[i] = caller_new(client, machine, spaces);
        threads[i] = thread_spawn(this_process(), make_requests, callers[i]);
    }
    while (!this_process()->must_stop) {
        thread_wait(this_process(), NO_DEADLINE);
    }
    for (uint64_t i = 0; i < count; i++) {
        thread_join(threads[i]);
        if (world.is_settled && i == 0) {
            prove_recovery(callers[i]);
        }
        caller_take_text(callers[i], NULL);
        real_free(callers[i]);
    }
}

bool run_engine(void *service)
{
    uint32_t machine = ((const struct service *)service)->machine;
    kvf_client_params params =
        KVF_INIT(kvf_client_params, .socket_path = world.nodes[machine].socket_path,
                 .flags = KVF_CLIENT_WATCH, .host_threads = (uint32_t)draw_between(1, 2));
    kvf_namespace *spaces[MODELS] = {namespace_of_model(0), namespace_of_model(1)};
    kvf_client *client = NULL;
    if (spaces[0] && spaces[1] && kvf_client_open(&params, &client) == KVF_OK) {
        serve(client, machine, spaces);
    }
    kvf_client_close(client);
    kvf_namespace_free(spaces[0]);
    kvf_namespace_free(spaces[1]);
    return true;
}
