// The calls that manage a store end by their deadline while it is frozen, and work once it wakes.
#include <signal.h>
#include <stdlib.h>

#include "tests/support/drive_fixture.h"
#include "tests/support/handoffs.h"

enum {
    SHORT_TIMEOUT_MS = 20
};

static kvf_status ask_for_stat(kvf_client *client, uint32_t timeout_ms)
{
    char *json = NULL;
    kvf_status status = kvf_client_stat(client, timeout_ms, &json);
    free(json);
    return status;
}

static kvf_status purge_a_tenant(kvf_client *client, uint32_t timeout_ms)
{
    return kvf_client_purge(
        client, &KVF_INIT(kvf_purge_params, .tenant = "another", .timeout_ms = timeout_ms), NULL);
}

static kvf_status give(kvf_client *client, uint32_t timeout_ms)
{
    kvf_handoff_params params = handoff_of(text);
    params.timeout_ms = timeout_ms;
    kvf_handoff *handoff = NULL;
    assert_ok(kvf_give(client, &params, &handoff));
    kvf_status status = kvf_handoff_wait(handoff);
    kvf_handoff_free(handoff);
    return status;
}

// Each has a client of its own, since one that has lost its patience would not wait at all.
static void flush_stat_purge_and_give_end_while_the_store_is_frozen(void **state)
{
    kvf_status (*const calls[])(kvf_client *, uint32_t) = {kvf_client_flush, ask_for_stat,
                                                           purge_a_tenant, give};
    kvf_client *clients[COUNT_OF(calls)];
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        clients[i] = open_client(KVF_CLIENT_LOOKUP_ONLY | KVF_CLIENT_REQUIRE_STORE);
    }

    freeze_store();
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        assert_status(calls[i](clients[i], SHORT_TIMEOUT_MS), KVF_TIMEOUT);
    }

    assert_int_equal(kill(world.store, SIGCONT), 0);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        EVENTUALLY(calls[i](clients[i], PATIENCE_MS) == KVF_OK)
            ;
    }
    assert_nothing_is_pinned();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(flush_stat_purge_and_give_end_while_the_store_is_frozen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
