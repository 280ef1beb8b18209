// The disk tier at work: what becomes durable and when, and what never waits for it.
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/drive_fixture.h"

static void sigterm_flushes(void **state)
{
    start_faulty_store();
    world.faults->stall_writes = true;
    store_text(rank, text);
    kill(world.store, SIGTERM);
    EVENTUALLY(!kvf_client_connected(world.client))
        ;
    world.faults->stall_writes = false;
    assert_int_equal(signal_store(0), 0);
    start_store_with_disk("1M", "16M");
    assert_int_equal(look_up(world.client, text).ram_tokens, 0);
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(stat_of("hit_tokens", "disk"), LENGTH);
    assert_ok(load_text(rank, text));
    assert_int_equal(stat_of("hit_tokens", "ram"), LENGTH);
}

static bool index_file_names_the_last_chunk(void)
{
    static char index[1 << 20];
    kvf_digest key;
    assert_ok(kvf_prompt_key(text->prompt, LENGTH, &key));
    int fd = open(drive_file("index").text, O_RDONLY);
    ssize_t size = read(fd, index, sizeof index);
    close(fd);
    return memmem(index, (size_t)MAX(size, 0), &key, sizeof key) != NULL;
}

static void chunks_become_durable_unasked(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    EVENTUALLY(index_file_names_the_last_chunk())
        ;
    assert_ok(flush()); // only so that the kill does not fall within that commit
    signal_store(SIGKILL);
    start_store_with_disk("1M", "16M");
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void concurrent_loads_share_one_read(void **state)
{
    enum {
        READERS = 4
    };
    start_faulty_store();
    store_text(rank, text);
    stop_store();
    start_faulty_store();
    world.faults->stall_reads = true;
    struct rank *readers[READERS];
    kvf_op *ops[READERS];
    for (size_t i = 0; i < READERS; i++) {
        readers[i] =
            make_rank(model, (struct layout){.max_tokens = LENGTH, .client = open_client(0)});
        kvf_transfer_params params = transfer_of(readers[i], text);
        assert_ok(kvf_load(readers[i]->pages, &params, &ops[i]));
    }
    EVENTUALLY(stat_of("transfers", NULL) == (uint64_t)2 * READERS)
        ;
    world.faults->stall_reads = false;
    for (size_t i = 0; i < READERS; i++) {
        assert_ok(kvf_op_wait(ops[i]));
        kvf_op_free(ops[i]);
        assert_true(rank_holds(readers[i], text, LENGTH));
    }
    assert_int_equal(stat_of("hit_tokens", "disk"), READERS * LENGTH);
    assert_int_equal(stat_of("read_bytes", "disk"), CHUNKS * SMALL_CHUNK_BYTES);
}

// If a store waited for the disk at all, it would wait for ever here.
static void a_stalled_disk_holds_up_no_store_and_no_hit_in_ram(void **state)
{
    start_faulty_store();
    store_text(rank, text);
    stop_store();
    start_faulty_store();
    world.faults->stall_writes = true;
    world.faults->stall_reads = true;
    kvf_transfer_params params = transfer_of(rank, text);
    params.timeout_ms = 50;
    assert_status(run_load(rank, params), KVF_TIMEOUT);
    for (uint32_t topic = 1; topic < 20; topic++) {
        struct text *fresh = text_about(topic);
        rank_fill(rank, fresh);
        assert_ok(run_store(rank, transfer_of(rank, fresh)));
        assert_ok(load_text(rank, fresh));
    }
    assert_true(stat_of("unwritten_chunks", NULL) > 0);
    assert_int_equal(count_in_log("giving up"), 0);
    *world.faults = (struct faults){0};
    assert_ok(load_text(rank, text));
}

static void parents_on_disk_leave_ram_before_leaves_that_are_not(void **state)
{
    enum {
        WRITTEN = 3,
        POOL_CHUNKS = 42
    };
    start_faulty_store();
    store_text(rank, front_of_text(WRITTEN));
    assert_ok(flush());
    world.faults->stall_writes = true;
    store_text_after(WRITTEN);
    for (uint32_t topic = 1; topic <= POOL_CHUNKS - CHUNKS + WRITTEN; topic++) {
        struct text *fresh =
            make_text(model, (struct text){.length = SMALL_CHUNK_TOKENS, .topic = topic});
        rank_fill(rank, fresh);
        assert_ok(run_store(rank, transfer_of(rank, fresh)));
    }
    assert_int_equal(stat_of("evictions", "ram"), WRITTEN);
    assert_int_equal(stat_of("unwritten_chunks", NULL), 0);
    world.faults->stall_writes = false;
    restart();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void a_container_gets_fallbacks_each_named_once(void **state)
{
    world.in_container = true;
    start_store_with_disk("1M", "16M");
    for (uint32_t topic = 0; topic < 10; topic++) {
        store_text(rank, text_about(topic));
    }
    assert_ok(load_text(rank, text));
    assert_int_equal(stat_of("hit_tokens", "disk"), LENGTH);
    assert_int_equal(count_in_log("io_uring was refused"), 1);
    assert_int_equal(count_in_log("has no O_DIRECT"), 1);

    // The pool takes nothing from /dev/shm, however small that is.
    assert_int_equal(count_mappings(world.store, "/memfd:kvferry-pool"), 1);
    assert_int_equal(count_mappings(world.store, "/dev/shm"), 0);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(sigterm_flushes),
        DRIVE_TEST(chunks_become_durable_unasked),
        DRIVE_TEST(concurrent_loads_share_one_read),
        DRIVE_TEST(a_stalled_disk_holds_up_no_store_and_no_hit_in_ram),
        DRIVE_TEST(parents_on_disk_leave_ram_before_leaves_that_are_not),
        DRIVE_TEST(a_container_gets_fallbacks_each_named_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
