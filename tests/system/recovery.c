// What a store, and `kvferry check`, make of a drive that changed while no store ran.
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kvstore/disk/check.h"
#include "kvstore/disk/records.h"
#include "tests/support/drive_fixture.h"

static void store_and_stop(void)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    stop_store();
}

static struct stat status_of_file(const char *name)
{
    struct stat file;
    assert_int_equal(stat(drive_file(name).text, &file), 0);
    return file;
}

static void ignore_progress(void *context, const struct check_report *report)
{
}

static void ignore_damage(void *context, uint64_t offset, const kvf_digest *key, const char *what)
{
}

static kvf_status check_drive(bool repair, struct check_report *report)
{
    struct check_options options = {repair, .progress = ignore_progress, .damage = ignore_damage};
    return check_directory(world.disks[0].text, &options, report);
}

static void the_budget_may_change_between_runs(void **state)
{
    start_store_with_disk("1M", "16M");
    for (uint32_t topic = 0; topic < 50; topic++) {
        store_text(rank, text_about(topic));
    }
    stop_store();
    start_store_with_disk("1M", "8M");
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(held_tokens(text_about(49)), 0);
    assert_int_equal(count_in_log("lay beyond --disk-size"), 1);
    restart();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void a_smaller_budget_takes_room_back_from_the_index(void **state)
{
    start_store_with_disk("1M", "128M");
    restart();
    assert_in_range(status_of_file("data").st_blocks + status_of_file("index").st_blocks, 1,
                    16 * MIB / S_BLKSIZE);
}

// A commit that grows the tree and shrinks it again leaves pages at the end unwritten.
static void a_sound_index_is_never_taken_for_cut_short(void **state)
{
    struct directory directory = {.path = world.directory};
    struct records records;
    assert_ok(records_open(&records, &directory, true));
    for (uint32_t count = 10; count < 400; count += 10) {
        struct buffer changes = {0};
        for (uint32_t page = 0; page < count; page++) {
            changes_put_run(&changes, &(struct run_record){.first_page = page, .shard_count = 1});
        }
        for (uint32_t page = count - 1; page > 0; page--) {
            changes_delete_run(&changes, page);
        }
        assert_int_equal(records_commit(&records, &changes), 0);
        buffer_free(&changes);
        records_close(&records);
        assert_ok(records_open(&records, &directory, true));
    }
    records_close(&records);
}

static void a_deleted_data_file_takes_its_chunks_and_leaves_the_purges(void **state)
{
    store_and_stop();
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[1].text, "--disk-size", "16M"));
    store_text(rank, text_about(1));
    restart();
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
    store_text(rank, text);
    stop_store();
    assert_int_equal(unlink(drive_file("data").text), 0);
    start_store_with_disk("1M", "16M");
    assert_int_equal(held_tokens(text), 0);
    stop_store();
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk", world.disks[1].text,
                      "--disk-size", "32M"));
    assert_int_equal(held_tokens(text), 0);
    assert_int_equal(held_tokens(text_about(1)), 0);
}

// In every copy that the file has of it.
static void damage_the_namespace_record(void)
{
    static char index[1 << 20];
    static const char word[] = "\"bfloat16\"";
    int fd = open(drive_file("index").text, O_RDWR);
    ssize_t size = read(fd, index, sizeof index);
    assert_in_range(size, 1, sizeof index - 1);
    for (char *found; (found = memmem(index, (size_t)size, word, strlen(word)));) {
        found[1] ^= 1;
    }
    assert_int_equal(pwrite(fd, index, (size_t)size, 0), size);
    close(fd);
}

static void check_counts_the_runs_of_a_damaged_namespace(void **state)
{
    struct check_report report;
    store_and_stop();
    assert_ok(check_drive(false, &report));
    assert_int_equal(report.damaged_records, 0);
    damage_the_namespace_record();
    assert_ok(check_drive(true, &report));
    assert_int_equal(report.damaged_records, CHUNKS);
    assert_ok(check_drive(false, &report));
    assert_int_equal(report.total_records, 0);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(the_budget_may_change_between_runs),
        DRIVE_TEST(a_smaller_budget_takes_room_back_from_the_index),
        DRIVE_TEST(a_sound_index_is_never_taken_for_cut_short),
        DRIVE_TEST(a_deleted_data_file_takes_its_chunks_and_leaves_the_purges),
        DRIVE_TEST(check_counts_the_runs_of_a_damaged_namespace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
