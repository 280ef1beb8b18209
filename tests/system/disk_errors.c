// Failed writes and damaged data, which cost the chunks that they touch and no others.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/drive_fixture.h"

enum {
    SHARD_BYTES = SMALL_CHUNK_BYTES / 2
};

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

enum damage {
    FLIPPED_BIT,
    ZEROED_PAGE,
    OTHER_HEAD,
    OTHER_CHUNK,
    WRONG_DIRECTORY,
    CUT_SHORT,
    DAMAGES,
};

// Each damages the third chunk, and nothing before it.
static void damage_data(enum damage kind)
{
    char shards[2][SHARD_BYTES];
    off_t offset = (off_t)2 * SMALL_CHUNK_BYTES;
    int fd = open(drive_file("data").text, O_RDWR);
    assert_int_equal(pread(fd, shards, sizeof shards, offset), sizeof shards);
    if (kind == FLIPPED_BIT) {
        shards[1][5000] ^= 0x10;
    } else if (kind == ZEROED_PAGE) {
        memset(shards[0] + 4096, 0, 4096);
    } else if (kind == OTHER_HEAD) {
        memcpy(shards[0], shards[1], SHARD_BYTES);
    } else if (kind == OTHER_CHUNK) {
        assert_int_equal(pread(fd, shards, sizeof shards, 0), sizeof shards);
    } else if (kind == WRONG_DIRECTORY) {
        memset(shards[0] + 56, 0x7f, 8);
    }
    assert_int_equal(pwrite(fd, shards, sizeof shards, offset), sizeof shards);
    assert_int_equal(kind == CUT_SHORT ? ftruncate(fd, offset + 4096) : 0, 0);
    close(fd);
}

static void damaged_data_is_a_counted_miss(void **state)
{
    for (enum damage kind = 0; kind < DAMAGES; kind++) {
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
    assert_int_equal(truncate(drive_file("data").text, (off_t)2 * SMALL_CHUNK_BYTES + 4096), 0);
    assert_status(load_text(rank, text), KVF_MISS);
    assert_true(stat_of("misses", "disk_error") > 0);
    EVENTUALLY(held_tokens(text) == 2 * SMALL_CHUNK_TOKENS)
        ;
    assert_int_equal(restore_text(rank, text), 2 * SMALL_CHUNK_TOKENS);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(a_failed_write_is_repeated_and_a_short_one_is_finished),
        DRIVE_TEST(a_failed_write_does_not_cost_the_descendants),
        DRIVE_TEST(io_uring_writes_that_fail_are_misses),
        DRIVE_TEST(damaged_data_is_a_counted_miss),
        DRIVE_TEST(a_file_cut_short_under_a_running_store_is_a_miss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
