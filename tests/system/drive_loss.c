// When a store gives a drive up, and how it serves on.
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/drive_fixture.h"

static void serves_on_without_its_drive(const char *cause)
{
    EVENTUALLY(stat_of("capacity_bytes", "disk") == 0)
        ;
    assert_int_equal(count_in_log("giving up the drive"), 1);
    assert_true(count_in_log(cause) > 0);
    for (uint32_t topic = 100; topic < 108; topic++) {
        store_text(rank, text_about(topic));
        assert_ok(load_text(rank, text_about(topic)));
    }
    assert_status(flush(), KVF_IO_ERROR);
    assert_error(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL),
                 KVF_IO_ERROR, "would return");
    *world.faults = (struct faults){0};
    assert_int_not_equal(signal_store(SIGTERM), 0);
}

static void deleted_files_are_reported_and_the_store_serves_on(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    assert_ok(flush());
    remove_tree(world.disks[0].text);
    store_text(rank, text_about(1));
    EVENTUALLY(count_in_log("its files were deleted") == 1)
        ; // with nobody asking
    assert_ok(load_text(rank, text));
    serves_on_without_its_drive("its files were deleted");
}

static void a_full_disk_is_reported_and_the_store_serves_on(void **state)
{
    start_faulty_store();
    world.faults->failing_writes = INT_MAX;
    world.faults->write_error = ENOSPC;
    for (uint32_t topic = 0; topic < 20; topic++) {
        store_text(rank, text_about(topic));
    }
    serves_on_without_its_drive("No space left on device");
}

static void a_failed_sync_gives_the_drive_up(void **state)
{
    start_faulty_store();
    world.faults->sync_error = EIO;
    store_text(rank, text);
    assert_status(flush(), KVF_IO_ERROR);
    serves_on_without_its_drive("Input/output error");
    start_store_with_disk("1M", "16M");
    assert_int_equal(held_tokens(text), 0);
}

static void an_index_cut_short_under_a_running_store_gives_the_drive_up(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    assert_ok(flush());
    assert_int_equal(truncate(drive_file("index").text, 0), 0);
    store_text(rank, text_about(1));
    serves_on_without_its_drive("the index file was cut short");
}

static void a_store_that_was_stopped_keeps_its_drive(void **state)
{
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "16M",
                      "--no-io-uring", "--stall-timeout-ms", "2000"));
    world.faults->stall_writes = true;
    store_text(rank, text);
    EVENTUALLY(world.faults->stalled_count > 0)
        ;
    freeze_store();
    uint64_t timed_out_ns = deadline_after_ms(2000);
    EVENTUALLY(clock_now_ns() > timed_out_ns)
        ;
    world.faults->stall_writes = false;
    assert_int_equal(kill(world.store, SIGCONT), 0);
    assert_ok(flush());
    assert_int_equal(count_in_log("giving up"), 0);
}

static void a_silent_drive_is_given_up(void **state)
{
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "16M",
                      "--no-io-uring", "--stall-timeout-ms", "100"));
    world.faults->stall_writes = true;
    store_text(rank, text);
    serves_on_without_its_drive("stopped answering");
}

// The limit stretches the chunk's one read to 2.5 s, which is more than the timeout and its grace.
static void a_drive_that_keeps_to_its_read_limit_is_not_taken_for_silent(void **state)
{
    struct model *wide =
        make_model((struct model){.chunk_tokens = SMALL_CHUNK_TOKENS,
                                  .layer_count = 1,
                                  .layers = {{.head_count = 20, .part_bytes = {8192}}}});
    struct rank *reader = make_rank(wide, (struct layout){.max_tokens = SMALL_CHUNK_TOKENS});
    struct text *stored = make_text(wide, (struct text){.length = SMALL_CHUNK_TOKENS});
    start_store_with_disk("16M", "16M");
    store_text(reader, stored);
    stop_store();
    start_store(FLAGS("--ram", "16M", "--disk", world.disks[0].text, "--disk-size", "16M",
                      "--disk-read-limit", "1MiB", "--stall-timeout-ms", "1000"));
    assert_ok(load_text(reader, stored));
    assert_int_equal(count_in_log("giving up"), 0);
}

static void start_on_two_drives(void)
{
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk", world.disks[1].text,
                      "--disk-size", "32M", "--no-io-uring"));
}

static void a_failed_drive_loses_only_its_chunks(void **state)
{
    enum {
        TEXTS = 80
    };
    struct text *texts[TEXTS];
    snprintf(world.faults->only_path, sizeof world.faults->only_path, "/disk1/");
    start_on_two_drives();
    for (uint32_t i = 0; i < TEXTS; i++) {
        texts[i] = make_text(model, (struct text){.length = SMALL_CHUNK_TOKENS, .topic = i + 1});
        store_text(rank, texts[i]);
    }
    stop_store();
    start_on_two_drives();
    world.faults->read_error = EIO;
    uint32_t loaded_count = 0;
    for (uint32_t i = 0; i < TEXTS; i++) {
        loaded_count += load_text(rank, texts[i]) == KVF_OK;
    }
    assert_int_equal(loaded_count, TEXTS / 2);
    assert_int_equal(count_in_log("giving up the drive"), 1);

    store_text(rank, text);
    stop_store();
    start_store_with_disk("1M", "16M");
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void what_ram_has_of_a_failed_drive_moves_to_another(void **state)
{
    start_on_two_drives();
    store_text(rank, front_of_text(2));
    assert_ok(flush());
    remove_tree(world.disks[1].text);
    EVENTUALLY(stat_of("capacity_bytes", "disk") < 16 * MIB)
        ;
    store_text_after(2);
    restart();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(deleted_files_are_reported_and_the_store_serves_on),
        DRIVE_TEST(a_full_disk_is_reported_and_the_store_serves_on),
        DRIVE_TEST(a_failed_sync_gives_the_drive_up),
        DRIVE_TEST(an_index_cut_short_under_a_running_store_gives_the_drive_up),
        DRIVE_TEST(a_store_that_was_stopped_keeps_its_drive),
        DRIVE_TEST(a_silent_drive_is_given_up),
        DRIVE_TEST(a_drive_that_keeps_to_its_read_limit_is_not_taken_for_silent),
        DRIVE_TEST(a_failed_drive_loses_only_its_chunks),
        DRIVE_TEST(what_ram_has_of_a_failed_drive_moves_to_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
