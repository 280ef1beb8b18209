// What a store, and `kvferry check`, make of a damaged index or purge log. The fuzz target of the
// same name tries far more kinds of damage, without a store.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kvstore/disk/check.h"
#include "kvstore/disk/records.h"
#include "tests/support/drive_fixture.h"

enum {
    TEXTS = 8,
    DEFAULT_SEEDS = 20, // or KVFERRY_TEST_SEEDS
};

struct image {
    char bytes[1 << 19];
    size_t size;
};

static void save(struct image *image, const char *name)
{
    int fd = open(drive_file(name).text, O_RDONLY);
    image->size = (size_t)read(fd, image->bytes, sizeof image->bytes);
    assert_in_range(image->size, 1, sizeof image->bytes - 1);
    close(fd);
}

// In place, as a fault would.
static void put_back(const struct image *image, const char *name)
{
    int fd = open(drive_file(name).text, O_WRONLY);
    assert_int_equal(pwrite(fd, image->bytes, image->size, 0), image->size);
    assert_int_equal(ftruncate(fd, (off_t)image->size), 0);
    close(fd);
}

// Every page with a run of the last text's last chunk.
static void zero_pages_of_last_text(void)
{
    static struct image image;
    kvf_digest key;
    assert_ok(kvf_prompt_key(text_about(TEXTS - 1)->prompt, LENGTH, &key));
    save(&image, "index");
    for (char *found; (found = memmem(image.bytes, image.size, &key, sizeof key));) {
        memset(image.bytes + round_down(found - image.bytes, PAGE_BYTES), 0, PAGE_BYTES);
    }
    put_back(&image, "index");
}

static void ignore_progress(void *context, const struct check_report *report)
{
}

static void ignore_damage(void *context, uint64_t offset, const kvf_digest *key, const char *what)
{
}

static struct check_report report; // of the last check

static kvf_status check_drive(bool repair)
{
    struct check_options options = {repair, .progress = ignore_progress, .damage = ignore_damage};
    return check_directory(world.disks[0].text, &options, &report);
}

static void start(void)
{
    start_store_with_disk("1M", "16M");
}

static void store_texts(void)
{
    start();
    for (uint32_t topic = 0; topic < TEXTS; topic++) {
        store_text(rank, text_about(topic));
    }
    assert_ok(flush());
}

static void purge_all(void)
{
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
}

static void assert_text_stays_purged(void)
{
    start();
    assert_int_equal(held_tokens(text), 0);
    stop_store();
}

static void assert_drive_works(void)
{
    struct text *fresh = text_about(TEXTS);
    store_text(rank, fresh);
    stop_store();
    assert_ok(check_drive(false));
    start();
    assert_ok(load_text(rank, fresh));
}

static void an_index_that_is_no_index_starts_the_drive_empty(void **state)
{
    store_texts();
    stop_store();
    assert_ok(write_text_file(drive_file("index").text, "not LMDB"));
    start();
    assert_int_equal(count_in_log("The drive starts empty"), 1);
    assert_int_equal(held_tokens(text), 0);
    assert_drive_works();
}

static void an_index_cut_short_is_named_and_mended(void **state)
{
    store_texts();
    stop_store();
    assert_int_equal(truncate(drive_file("index").text, 2 * PAGE_BYTES), 0);
    assert_error(check_drive(false), KVF_CORRUPT, "page 2 was cut short. The store rebuilds it");
    start();
    assert_int_equal(count_in_log("cut short. The drive starts empty"), 1);
    assert_int_equal(held_tokens(text), 0);
    assert_drive_works();
}

static void a_zeroed_page_costs_only_its_own_records(void **state)
{
    store_texts();
    stop_store();
    zero_pages_of_last_text();
    start();
    assert_int_equal(count_in_log("is malformed. It was rebuilt from the"), 1);
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_in_range(restore_text(rank, text_about(TEXTS - 1)), 0, LENGTH - 1);
    assert_drive_works();
}

static void check_rebuilds_only_when_told(void **state)
{
    store_texts();
    stop_store();
    zero_pages_of_last_text();
    assert_error(check_drive(false), KVF_CORRUPT, "index is damaged: page");
    assert_error(check_drive(false), KVF_CORRUPT, "--repair");
    assert_ok(check_drive(true));
    start();
    assert_int_equal(count_in_log("damaged"), 0);
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void check_counts_the_runs_of_a_damaged_namespace(void **state)
{
    static struct image image;
    static const char word[] = "\"bfloat16\"";
    store_texts();
    stop_store();
    assert_ok(check_drive(false));
    assert_int_equal(report.damaged_records, 0);
    save(&image, "index");
    for (char *found; (found = memmem(image.bytes, image.size, word, strlen(word)));) {
        found[1] ^= 1;
    }
    put_back(&image, "index");
    assert_ok(check_drive(true));
    assert_int_equal(report.damaged_records, TEXTS * CHUNKS);
    assert_ok(check_drive(false));
    assert_int_equal(report.total_records, 0);
}

static void an_index_that_cannot_be_read_starts_the_drive_empty(void **state)
{
    store_texts();
    stop_store();
    snprintf(world.faults->only_path, sizeof world.faults->only_path, "/index");
    world.faults->read_error = EIO;
    start();
    world.faults->read_error = 0;
    assert_int_equal(count_in_log("cannot be read. The drive starts empty"), 1);
    assert_drive_works();
}

static void with_no_room_to_rebuild_the_drive_starts_empty(void **state)
{
    store_texts();
    stop_store();
    zero_pages_of_last_text();
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){6 * PAGE_BYTES, usual.rlim_max}), 0);
    kvf_status status = check_drive(true);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_ok(status);
    start();
    assert_int_equal(held_tokens(text), 0);
    assert_drive_works();
}

// Either page may have the last commit. Without that, the index has the runs and not the rule.
static void purge_and_lose_each_commit(bool damages_log)
{
    static struct image purged;
    static struct image damaged;
    store_texts();
    purge_all();
    signal_store(SIGKILL);
    save(&purged, "index");
    for (size_t page = 0; page < 2; page++) {
        damaged = purged;
        memset(damaged.bytes + page * PAGE_BYTES, 0, PAGE_BYTES);
        put_back(&damaged, "index");
        if (damages_log) {
            assert_ok(write_text_file(drive_file("purges").text, "no log"));
        }
        assert_text_stays_purged();
        assert_int_equal(count_in_log("purges may be forgotten"), damages_log ? page + 1 : 0);
    }
}

static void a_purge_outlives_the_commit_that_held_it(void **state)
{
    purge_and_lose_each_commit(false);
}

static void with_both_damaged_no_run_is_kept(void **state)
{
    purge_and_lose_each_commit(true);
}

// Returns the index as it was before the purge.
static const struct image *purge_and_stop(void)
{
    static struct image earlier;
    store_texts();
    save(&earlier, "index");
    purge_all();
    stop_store();
    return &earlier;
}

static void a_purge_outlives_an_index_that_is_put_back(void **state)
{
    put_back(purge_and_stop(), "index");
    assert_text_stays_purged();
}

static void a_damaged_purge_log_is_written_anew(void **state)
{
    const struct image *earlier = purge_and_stop();
    assert_int_equal(truncate(drive_file("purges").text, 16), 0); // where its first rule begins
    assert_error(check_drive(false), KVF_CORRUPT, "purges is damaged");
    assert_text_stays_purged();
    assert_int_equal(count_in_log("is written anew from the index"), 1);
    put_back(earlier, "index");
    assert_text_stays_purged();
}

static void a_drive_that_was_away_learns_of_a_purge_from_one_without_an_index(void **state)
{
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[1].text, "--disk-size", "16M"));
    store_text(rank, text);
    restart();
    purge_all();
    stop_store();
    assert_int_equal(unlink(drive_file("index").text), 0);
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk", world.disks[1].text,
                      "--disk-size", "32M"));
    assert_int_equal(count_in_log("index is missing. The drive starts empty"), 1);
    assert_int_equal(held_tokens(text), 0);
}

static void damage_by_chance(struct image *image, unsigned seed)
{
    uint64_t random = mix_bits(seed);
    if (seed % 4 == 0) {
        image->size = random % image->size;
    }
    for (unsigned i = 0; i < seed % 4 * 4; i++, random = mix_bits(random)) {
        size_t page = (random >> 32) % (image->size / PAGE_BYTES);
        size_t place = (random >> 8) % (i % 2 ? PAGE_BYTES : 160);
        image->bytes[page * PAGE_BYTES + place] = (char)random;
    }
}

static void random_damage_gives_the_right_bytes_or_a_miss(void **state)
{
    static struct image sound;
    static struct image damaged;
    struct text *texts[TEXTS];
    for (uint32_t topic = 0; topic < TEXTS; topic++) {
        texts[topic] = text_about(topic);
    }
    store_texts();
    stop_store();
    save(&sound, "index");
    const char *wanted = getenv("KVFERRY_TEST_SEEDS");
    unsigned long seed_count = wanted ? strtoul(wanted, NULL, 10) : DEFAULT_SEEDS;
    unsigned mended_count = 0;
    for (unsigned seed = 0; seed < seed_count; seed++) {
        damaged = sound;
        damage_by_chance(&damaged, seed);
        put_back(&damaged, "index");
        kvf_status status = check_drive(false);
        assert_true(status == KVF_OK || status == KVF_CORRUPT);
        mended_count += status == KVF_CORRUPT;
        start();
        for (uint32_t topic = 0; topic < TEXTS; topic++) {
            restore_text(rank, texts[topic]);
        }
        stop_store();
        assert_ok(check_drive(false));
    }
    assert_in_range(mended_count, seed_count / 4, seed_count); // every cut, at least
}

static void damage_under_a_running_store_gives_the_drive_up(void **state)
{
    store_texts();
    zero_pages_of_last_text();
    store_text(rank, text_about(TEXTS));
    assert_status(flush(), KVF_IO_ERROR);
    assert_int_not_equal(count_in_log("written to the index file, and damaged it"), 0);
    store_text(rank, text_about(TEXTS + 1));
    assert_ok(load_text(rank, text_about(TEXTS + 1)));
    signal_store(SIGKILL);
    start();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void a_harmless_write_under_a_running_store_is_borne(void **state)
{
    static struct image same;
    store_texts();
    save(&same, "index");
    put_back(&same, "index");
    assert_drive_works();
}

static void commit_and_reopen(struct records *records, const struct directory *directory,
                              struct buffer *changes)
{
    assert_int_equal(records_commit(records, changes), 0);
    buffer_free(changes);
    records_close(records);
    assert_ok(records_open(records, directory, true));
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
        commit_and_reopen(&records, &directory, &changes);
    }
    records_close(&records);
}

// Trees grow to three levels and shrink again, with long values and long lists of free pages.
static void a_sound_index_is_never_taken_for_damaged(void **state)
{
    static char description[MAX_DESCRIPTION_BYTES];
    memset(description, ' ', sizeof description - 1);
    struct directory directory = {.path = world.directory};
    struct records records;
    assert_ok(records_open(&records, &directory, true));
    uint64_t random = 1;
    for (uint32_t round = 0; round < 60; round++) {
        struct buffer changes = {0};
        for (uint32_t i = 0; i < (round % 5 == 0 ? 6000 : 50); i++) {
            random = mix_bits(random);
            struct run_record record = {.first_page = (uint32_t)(random % 2000),
                                        .shard_count = 1 + (random >> 32) % MAX_RECORD_SHARDS};
            if (round / 10 % 2 == 0 && random >> 62 != 0) {
                changes_put_run(&changes, &record);
            } else {
                changes_delete_run(&changes, record.first_page);
            }
        }
        changes_put_space(&changes, &(struct namespace_shape){.id = {{(uint8_t)(round % 3)}}},
                          description + random % sizeof description);
        commit_and_reopen(&records, &directory, &changes);
    }
    records_close(&records);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(an_index_that_is_no_index_starts_the_drive_empty),
        DRIVE_TEST(an_index_cut_short_is_named_and_mended),
        DRIVE_TEST(a_zeroed_page_costs_only_its_own_records),
        DRIVE_TEST(check_rebuilds_only_when_told),
        DRIVE_TEST(check_counts_the_runs_of_a_damaged_namespace),
        DRIVE_TEST(an_index_that_cannot_be_read_starts_the_drive_empty),
        DRIVE_TEST(with_no_room_to_rebuild_the_drive_starts_empty),
        DRIVE_TEST(a_purge_outlives_the_commit_that_held_it),
        DRIVE_TEST(with_both_damaged_no_run_is_kept),
        DRIVE_TEST(a_purge_outlives_an_index_that_is_put_back),
        DRIVE_TEST(a_damaged_purge_log_is_written_anew),
        DRIVE_TEST(a_drive_that_was_away_learns_of_a_purge_from_one_without_an_index),
        DRIVE_TEST(random_damage_gives_the_right_bytes_or_a_miss),
        DRIVE_TEST(damage_under_a_running_store_gives_the_drive_up),
        DRIVE_TEST(a_harmless_write_under_a_running_store_is_borne),
        DRIVE_TEST(a_sound_index_is_never_taken_for_cut_short),
        DRIVE_TEST(a_sound_index_is_never_taken_for_damaged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
