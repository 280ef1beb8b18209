// Nothing purged comes back, and nothing else goes.
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "tests/support/raw_client.h"

enum {
    LENGTH = 40,
    CHUNKS = 3
};

static struct model *model;
static struct rank *rank;

static void start_on(size_t first_drive, size_t drive_count)
{
    start_store(FLAGS("--ram", "4M", "--disk-size", drive_count > 1 ? "32M" : "16M",
                      "--no-io-uring", "--disk", world.disks[first_drive].text,
                      drive_count > 1 ? "--disk" : NULL, world.disks[1].text));
}

static int start(void **state)
{
    set_up_world(state);
    start_on(0, 1);
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    return 0;
}

static uint64_t purge(kvf_client *client, kvf_purge_params params)
{
    uint64_t count = 0;
    params.size = sizeof params;
    assert_ok(kvf_client_purge(client, &params, &count));
    return count;
}

static void each_scope_takes_its_own_chunks_for_good(void **state)
{
    struct model retrained = *model;
    retrained.weights = 1;
    struct model *other = make_model(retrained);
    kvf_digest other_id;
    kvf_namespace_id(other->space, &other_id);
    struct text *texts[] = {
        make_text(model, (struct text){.length = LENGTH, .tenant = "a", .salt = "s"}),
        make_text(model, (struct text){.length = LENGTH, .salt = "s"}),
        make_text(model, (struct text){.length = LENGTH, .tenant = "a"}),
        make_text(other, (struct text){.length = LENGTH}),
        make_text(model, (struct text){.length = LENGTH}),
    };
    const kvf_purge_params purges[] = {{.tenant = "a", .salt = "s"},
                                       {.salt = "s"},
                                       {.tenant = "a"},
                                       {.namespace_id = &other_id},
                                       {.all = true}};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        store_text(rank, texts[i]);
    }
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    for (size_t purged = 0; purged < COUNT_OF(purges); purged++) {
        assert_int_equal(purge(world.client, purges[purged]), CHUNKS);
        assert_status(load_text(rank, texts[purged]), KVF_MISS);
        signal_store(SIGKILL);
        start_on(0, 1);
        for (size_t i = 0; i < COUNT_OF(texts); i++) {
            assert_int_equal(restore_text(rank, texts[i]), i > purged ? LENGTH : 0);
        }
    }
    store_text(rank, texts[0]); // what is stored afterwards stays
    stop_store();
    start_on(0, 1);
    assert_ok(load_text(rank, texts[0]));
}

static void a_reservation_made_before_is_not_published(void **state)
{
    struct text *text = make_text(model, (struct text){.length = LENGTH});
    struct raw_client *writer = raw_greet();
    assert_ok(raw_reserve(writer, 1, text, 4096, PATIENCE_MS, NULL));
    purge(world.client, (kvf_purge_params){.all = true});
    store_text(rank, text);
    assert_status(raw_publish(writer, 1), KVF_PURGED);
    assert_int_equal(stat_of("dropped_stores", "purged"), 1);
    assert_ok(load_text(rank, text));
}

// The store has seen only the first few steps of this one when the purge comes.
static void a_store_submitted_before_is_dropped_whole(void **state)
{
    enum {
        LONG = 400 * SMALL_CHUNK_TOKENS
    };
    struct text *text = make_text(model, (struct text){.length = LONG});
    struct rank *wide = make_rank(model, (struct layout){.max_tokens = LONG});
    kvf_transfer_params params = transfer_of(wide, text);
    params.flags = KVF_TRANSFER_WAIT_FOR_ROOM;
    kvf_op *op = NULL;
    world.faults->stall_writes = true;
    assert_ok(kvf_store(wide->pages, &params, &op));
    EVENTUALLY(world.faults->stalled_count > 0 && held_tokens(text) > 0)
        ;
    assert_true(purge(open_client(KVF_CLIENT_LOOKUP_ONLY), (kvf_purge_params){.all = true}) > 0);
    assert_status(kvf_op_wait(op), KVF_PURGED);
    kvf_op_free(op);

    world.faults->stall_writes = false; // the writes that were in flight now land
    stop_store();
    start_on(0, 1);
    assert_int_equal(stat_of("chunks", NULL), 0);
}

static void a_drive_that_was_away_learns_of_the_purge(void **state)
{
    struct text *text = make_text(model, (struct text){.length = LENGTH, .tenant = "a"});
    struct text *kept = make_text(model, (struct text){.length = LENGTH, .tenant = "b"});
    store_text(rank, text);
    store_text(rank, kept);
    stop_store();
    start_on(1, 1);
    assert_int_equal(purge(world.client, (kvf_purge_params){.tenant = "a"}), 0);
    for (size_t drive_count = 2; drive_count > 0; drive_count--) {
        stop_store();
        start_on(0, drive_count);
        assert_int_equal(held_tokens(text), 0);
        assert_int_equal(held_tokens(kept), LENGTH);
    }
}

static void a_purge_names_the_drive_that_missed_it(void **state)
{
    stop_store();
    start_on(0, 2);
    store_text(rank, make_text(model, (struct text){.length = LENGTH}));
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    snprintf(world.faults->only_path, sizeof world.faults->only_path, "/disk1/");
    world.faults->sync_error = EIO;
    assert_error(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL),
                 KVF_IO_ERROR, path_format("empty %s", world.disks[1].text).text);
    assert_int_equal(stat_of("chunks", NULL), 0);
}

static void every_client_can_tell_that_there_was_a_purge(void **state)
{
    kvf_client *purger = open_client(KVF_CLIENT_LOOKUP_ONLY);
    assert_int_equal(kvf_client_purge_mark(world.client), 0);
    purge(purger, (kvf_purge_params){.tenant = "a"});
    uint64_t first = kvf_client_purge_mark(world.client);
    assert_true(first > 0);
    assert_int_equal(kvf_client_purge_mark(purger), 0);

    // Also of one that it did not ask about before a store came that knows of none.
    purge(purger, (kvf_purge_params){.tenant = "a"});
    stop_store();
    start_store(FLAGS("--ram", "4M"));
    assert_true(kvf_client_purge_mark(world.client) > first);
}

static void a_purge_must_say_what_it_takes(void **state)
{
    assert_error(
        kvf_client_purge(world.client, &(kvf_purge_params){.size = sizeof(kvf_purge_params)}, NULL),
        KVF_INVALID, "just one of");
    assert_error(kvf_client_purge(world.client,
                                  &KVF_INIT(kvf_purge_params, .all = true, .tenant = "a"), NULL),
                 KVF_INVALID, "just one of");
    assert_error(kvf_client_purge(world.client,
                                  &KVF_INIT(kvf_purge_params, .namespace_id = &(kvf_digest){{0}}),
                                  NULL),
                 KVF_INVALID, "zeros");
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, each_scope_takes_its_own_chunks_for_good),
        TEST_AFTER(start, a_reservation_made_before_is_not_published),
        TEST_AFTER(start, a_store_submitted_before_is_dropped_whole),
        TEST_AFTER(start, a_drive_that_was_away_learns_of_the_purge),
        TEST_AFTER(start, a_purge_names_the_drive_that_missed_it),
        TEST_AFTER(start, every_client_can_tell_that_there_was_a_purge),
        TEST_AFTER(start, a_purge_must_say_what_it_takes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
