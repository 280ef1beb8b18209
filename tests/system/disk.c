// The disk tier at work, and on drives that misbehave.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/oracle.h"

enum {
    CHUNKS = 10,
    LENGTH = CHUNKS * SMALL_CHUNK_TOKENS,
    SHARD_BYTES = SMALL_CHUNK_BYTES / 2
};

static struct model *model;
static struct rank *rank;
static struct text *text;

static struct text *text_about(uint32_t topic)
{
    return make_text(model, (struct text){.length = LENGTH, .topic = topic});
}

static int start(void **state)
{
    set_up_world(state);
    world.client = open_client(0);
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = text_about(0);
    return 0;
}

// The injected faults need threads.
static void start_faulty_store(void)
{
    start_store(
        FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "16M", "--no-io-uring"));
}

static void restart(void)
{
    stop_store();
    start_store_with_disk("1M", "16M");
}

static kvf_status flush(void)
{
    return kvf_client_flush(world.client, PATIENCE_MS);
}

static struct path data_path(void)
{
    return path_format("%s/data", world.disks[0].text);
}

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
    kvf_match match = {.size = sizeof match};
    assert_ok(kvf_lookup(world.client, text->prompt,
                         &KVF_INIT(kvf_lookup_params, .timeout_ms = PATIENCE_MS), &match));
    assert_int_equal(match.ram_tokens, 0);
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
    int fd = open(path_format("%s/index", world.disks[0].text).text, O_RDONLY);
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

static void a_failed_write_is_repeated_and_a_short_one_is_finished(void **state)
{
    static const int errors[] = {EIO, ENOSPC, 0};
    for (uint32_t i = 0; i < 2 * COUNT_OF(errors); i++) {
        int error = errors[i / 2];
        struct text *written = text_about(i);
        start_faulty_store();
        world.faults->short_writes = i % 2;
        world.faults->failing_writes = 1;
        world.faults->write_error = error;
        store_text(rank, written);
        assert_status(flush(), error ? KVF_IO_ERROR : KVF_OK);
        assert_int_equal(stat_of("disk_errors", NULL), error != 0);
        assert_ok(flush());
        restart();
        assert_int_equal(restore_text(rank, written), LENGTH);
        assert_int_equal(stat_of("checksum_failures", NULL), 0);
        stop_store();
    }
    assert_int_equal(count_in_log("No space left on device"), 2);
}

static struct text *front_of_text(uint32_t chunk_count)
{
    return make_text(model, (struct text){.length = chunk_count * SMALL_CHUNK_TOKENS});
}

// As an engine does that has the front already. It does not wait for room.
static void store_text_after(uint32_t chunk_count)
{
    kvf_transfer_params params = transfer_of(rank, text);
    params.first_token = chunk_count * SMALL_CHUNK_TOKENS;
    rank_fill(rank, text);
    assert_ok(run_store(rank, params));
}

static void a_failed_write_does_not_cost_the_descendants(void **state)
{
    start_faulty_store();
    world.faults->failing_writes = 1;
    world.faults->write_error = EIO;
    store_text(rank, front_of_text(1));
    assert_status(flush(), KVF_IO_ERROR);
    store_text_after(1);
    assert_ok(flush());
    restart();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

// The kernel cuts short the write that crosses the limit, and fails those beyond it.
static void io_uring_writes_that_fail_are_misses(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, front_of_text(6));
    assert_ok(flush());
    rlim_t limit = (rlim_t)6 * SMALL_CHUNK_BYTES + SHARD_BYTES;
    assert_int_equal(prlimit(world.store, RLIMIT_FSIZE, &(struct rlimit){limit, limit}, NULL), 0);
    store_text(rank, text);
    assert_status(flush(), KVF_IO_ERROR);
    EVENTUALLY(count_in_log("giving up the drive") == 1)
        ; // no repetition can succeed
    assert_int_equal(held_tokens(text), LENGTH);
    signal_store(SIGKILL);
    start_store_with_disk("1M", "16M");
    assert_int_equal(restore_text(rank, text), 6 * SMALL_CHUNK_TOKENS);
}

// Each damages the third chunk, and nothing before it.
static void damage_data(int kind)
{
    char shards[2][SHARD_BYTES];
    off_t offset = (off_t)2 * SMALL_CHUNK_BYTES;
    int fd = open(data_path().text, O_RDWR);
    assert_int_equal(pread(fd, shards, sizeof shards, offset), sizeof shards);
    if (kind == 0) {
        shards[1][5000] ^= 0x10;
    } else if (kind == 1) {
        memset(shards[0] + 4096, 0, 4096);
    } else if (kind == 2) { // the other head
        memcpy(shards[0], shards[1], SHARD_BYTES);
    } else if (kind == 3) { // another chunk
        assert_int_equal(pread(fd, shards, sizeof shards, 0), sizeof shards);
    } else if (kind == 4) { // the directory
        memset(shards[0] + 56, 0x7f, 8);
    }
    assert_int_equal(pwrite(fd, shards, sizeof shards, offset), sizeof shards);
    assert_int_equal(kind == 5 ? ftruncate(fd, offset + 4096) : 0, 0);
    close(fd);
}

static void damaged_data_is_a_counted_miss(void **state)
{
    for (int kind = 0; kind < 6; kind++) {
        start_store_with_disk("1M", "16M");
        store_text(rank, text);
        stop_store();
        damage_data(kind);
        start_store_with_disk("1M", "16M");
        assert_int_equal(held_tokens(text), LENGTH);
        assert_status(load_text(rank, text), KVF_CORRUPT);
        assert_true(stat_of("checksum_failures", NULL) > 0 && stat_of("misses", "corrupt") > 0);
        assert_int_equal(restore_text(rank, text), 2 * SMALL_CHUNK_TOKENS);
        restart();
        assert_int_equal(held_tokens(text), 2 * SMALL_CHUNK_TOKENS);
        stop_store();
        remove_tree(world.disks[0].text);
    }
}

static void a_file_cut_short_under_a_running_store_is_a_miss(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    restart();
    assert_int_equal(truncate(data_path().text, (off_t)2 * SMALL_CHUNK_BYTES + 4096), 0);
    assert_status(load_text(rank, text), KVF_MISS);
    assert_true(stat_of("misses", "disk_error") > 0);
    EVENTUALLY(held_tokens(text) == 2 * SMALL_CHUNK_TOKENS)
        ;
    assert_int_equal(restore_text(rank, text), 2 * SMALL_CHUNK_TOKENS);
}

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
    assert_int_equal(truncate(path_format("%s/index", world.disks[0].text).text, 0), 0);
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
        TEST_AFTER(start, sigterm_flushes),
        TEST_AFTER(start, chunks_become_durable_unasked),
        TEST_AFTER(start, concurrent_loads_share_one_read),
        TEST_AFTER(start, a_failed_write_is_repeated_and_a_short_one_is_finished),
        TEST_AFTER(start, a_failed_write_does_not_cost_the_descendants),
        TEST_AFTER(start, io_uring_writes_that_fail_are_misses),
        TEST_AFTER(start, damaged_data_is_a_counted_miss),
        TEST_AFTER(start, a_file_cut_short_under_a_running_store_is_a_miss),
        TEST_AFTER(start, deleted_files_are_reported_and_the_store_serves_on),
        TEST_AFTER(start, a_full_disk_is_reported_and_the_store_serves_on),
        TEST_AFTER(start, a_failed_sync_gives_the_drive_up),
        TEST_AFTER(start, an_index_cut_short_under_a_running_store_gives_the_drive_up),
        TEST_AFTER(start, a_store_that_was_stopped_keeps_its_drive),
        TEST_AFTER(start, a_silent_drive_is_given_up),
        TEST_AFTER(start, a_stalled_disk_holds_up_no_store_and_no_hit_in_ram),
        TEST_AFTER(start, parents_on_disk_leave_ram_before_leaves_that_are_not),
        TEST_AFTER(start, a_failed_drive_loses_only_its_chunks),
        TEST_AFTER(start, what_ram_has_of_a_failed_drive_moves_to_another),
        TEST_AFTER(start, a_container_gets_fallbacks_each_named_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
