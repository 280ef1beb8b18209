// What clients send to a store. support/node.h has the steps.
#include "kvstore/connection.h"
#include "tests/fuzz/support/node.h"

static bool run(struct input script)
{
    struct store_config config = node_config();
    node_open(&config);
    struct cue cue;
    struct input body;
    while (take_step(&script, &cue, &body)) {
        cue.action %= NODE_ACTIONS;
        node_act(cue, body);
    }
    return node_close();
}

// Both clients greet the store, and the first stores and fetches a chunk.
static struct buffer begin_script(void)
{
    struct buffer script = {0};
    add_hello(&script, CLIENT_SENDS);
    add_hello(&script, OTHER_CLIENT_SENDS);
    add_store(&script, 1, PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FETCH, 9);
    append_fetch(&script, 1);
    return script;
}

static void sow_management(void)
{
    struct buffer script = begin_script();
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_WATCH, 0);
    add_cue(&script, CLIENT_SENDS, MESSAGE_LOOKUP, 2);
    append_lookup(&script, 2);
    add_cue(&script, CLIENT_SENDS, MESSAGE_OUTCOME, 0);
    APPEND(&script, struct lookup_outcome, 32, 16, true);
    add_cue(&script, CLIENT_SENDS, MESSAGE_HOLD, 3);
    APPEND(&script, struct hold_request, 5, 2, 0);
    append_keys(&script, 2);
    add_cue(&script, CLIENT_SENDS, MESSAGE_PREFETCH, 0);
    append_prefetch(&script, 2);
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_PURGE, 4);
    APPEND(&script, struct purge_request, sample_origin.salt, false);
    add_cue(&script, CLIENT_SENDS, MESSAGE_UNHOLD, 0);
    APPEND(&script, uint64_t, 5);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FLUSH, 5);
    add_cue(&script, CLIENT_SENDS_BYTES, 0, 0);
    APPEND(&script, struct frame, .type = MESSAGE_STAT, .id = 6);
    seed_buffer(ACCEPTED, &script);
}

static void sow_pressure(void)
{
    struct buffer script = begin_script();
    add_store(&script, 2, 4 * PAGE_BYTES);
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_RESERVE, 1);
    append_reserve(&script, 9, 4 * PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_RESERVE, 3);
    append_reserve(&script, 9, 4 * PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_RELEASE, 9);
    APPEND(&script, uint64_t, 1);
    add_cue(&script, TIME_PASSES, 0, 255);
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_PUBLISH, 1);
    APPEND(&script, kvf_digest, {3});
    add_cue(&script, CLIENT_RECONNECTS, 0, 0);
    seed_buffer(REFUSED, &script);
}

static void sow(void)
{
    sow_management();
    sow_pressure();
    struct buffer script = begin_script();
    add_cue(&script, CLIENT_SENDS, MESSAGE_HANDOFF_GIVE, 20);
    append_handoff(&script, 2, NULL);
    add_store(&script, 2, PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_HANDOFF_FINISH, 20);
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_HANDOFF_TAKE, 21);
    append_handoff(&script, 2, "another:1");
    add_cue(&script, OTHER_CLIENT_SENDS, MESSAGE_HANDOFF_ABANDON, 21);
    seed_buffer(ACCEPTED, &script);
}

const struct fuzz_target socket_requests_target = {"socket_requests", run, sow,
                                                   .takes_json = false};
