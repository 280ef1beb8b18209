// What a store makes of a drive whose budget or data file changed while no store ran.
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/drive_fixture.h"

static struct stat status_of_file(const char *name)
{
    struct stat file;
    assert_int_equal(stat(drive_file(name).text, &file), 0);
    return file;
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

static void a_deleted_data_file_takes_its_chunks_and_leaves_the_purges(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, text);
    stop_store();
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

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(the_budget_may_change_between_runs),
        DRIVE_TEST(a_smaller_budget_takes_room_back_from_the_index),
        DRIVE_TEST(a_deleted_data_file_takes_its_chunks_and_leaves_the_purges),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
