// Damage to the index of a drive that has seen some use, and to its purge log. An input is a list
// of blows. Afterwards the index must open, give only what was once written, and bear more use.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kvstore/disk/recovery.h"
#include "tests/fuzz/support/script.h"

enum blow_kind {
    FLIP_BITS,
    SET_NUMBER,
    FLIP_BITS_IN_HEAD, // of a page, where LMDB keeps most of what it trusts
    ZERO_SECTOR,
    ZERO_PAGE,
    MISPLACE_PAGE,
    FORGE_PAGE, // another page, under this one's number
    LOSE_WRITE, // the page as it was some commits before
    CUT_INDEX,
    FLIP_BITS_IN_LOG,
    CUT_LOG,
    BLOW_KINDS
};

struct blow {
    uint8_t kind;
    uint8_t page;
    uint16_t place;
    uint32_t value;
};

enum {
    RUN_PLACES = 400,
    ROUNDS = 6, // of use, each with its purges
    RULES_IN_A_ROUND = 20,
    HEAD_BYTES = 160,
    SECTOR_BYTES = 512,
    SEEDS = 60,
};

static struct {
    struct directory directory;
    struct buffer index;
    struct buffer older_index;
    struct buffer log;
} drive;

struct census {
    uint64_t rule_count;
    uint64_t run_count;
};

static struct run_record run_at(uint32_t page)
{
    return (struct run_record){.key = sample_key((uint8_t)page),
                               .first_page = page,
                               .shard_count = page % 50 == 0 ? MAX_RECORD_SHARDS : 1 + page % 4};
}

static void use(struct records *records, unsigned round)
{
    static char description[3 * PAGE_BYTES]; // which overflows its page
    struct buffer changes = {0};
    memset(description, ' ', sizeof description - 1);
    changes_put_space(&changes, &sample_shape, description + round);
    for (uint32_t page = 0; page < RUN_PLACES; page++) {
        struct run_record record = run_at(page);
        if (page / 60 % 3 == round % 3) {
            changes_delete_run(&changes, page);
        } else if ((page / 100 + round) % 2 == 0) {
            changes_put_run(&changes, &record);
        }
    }
    for (unsigned i = 0; i < RULES_IN_A_ROUND; i++) {
        changes_put_purge(&changes, &(struct purge_rule){{{(uint8_t)i, (uint8_t)round}}, 1, 0});
    }
    ASSERT(records_commit(records, &changes) == 0);
    buffer_free(&changes);
}

static struct buffer read_scratch_file(const char *name)
{
    struct buffer bytes = {0};
    int fd = open(scratch_path(name).text, O_RDONLY | O_CLOEXEC);
    off_t size = lseek(fd, 0, SEEK_END);
    ASSERT(size > 0 && pread(fd, buffer_extend(&bytes, (size_t)size), (size_t)size, 0) == size);
    close(fd);
    return bytes;
}

static void set_up(void)
{
    struct records records;
    ASSERT(directory_claim(&drive.directory, scratch_folder()) == KVF_OK);
    ASSERT(recovery_open(&records, &drive.directory) == KVF_OK);
    for (unsigned round = 0; round < ROUNDS; round++) {
        use(&records, round);
        if (round == ROUNDS / 2) {
            drive.older_index = read_scratch_file("index");
        }
    }
    records_close(&records);
    drive.index = read_scratch_file("index");
    drive.log = read_scratch_file("purges");
}

static void strike_page(struct blow blow, char *index)
{
    size_t page_count = drive.index.size / PAGE_BYTES;
    uint64_t number = blow.page % page_count;
    char *page = index + number * PAGE_BYTES;
    size_t place = blow.place % (blow.kind == FLIP_BITS_IN_HEAD ? HEAD_BYTES : PAGE_BYTES);
    if (blow.kind == FLIP_BITS || blow.kind == FLIP_BITS_IN_HEAD) {
        page[place] = (char)(page[place] ^ blow.value);
    } else if (blow.kind == SET_NUMBER) {
        memcpy(page + round_down(place, 2), &blow.value, sizeof(uint16_t));
    } else if (blow.kind == ZERO_SECTOR) {
        memset(page + round_down(place, SECTOR_BYTES), 0, SECTOR_BYTES);
    } else if (blow.kind == ZERO_PAGE) {
        memset(page, 0, PAGE_BYTES);
    } else if (blow.kind == LOSE_WRITE) {
        memcpy(page, (char *)drive.older_index.data + number * PAGE_BYTES % drive.older_index.size,
               PAGE_BYTES);
    } else {
        memmove(page, index + blow.place % page_count * PAGE_BYTES, PAGE_BYTES);
        memcpy(page, &number, blow.kind == FORGE_PAGE ? sizeof number : 0);
    }
}

// Returns whether it has spared one of the two files.
static bool damage(struct input blows)
{
    struct input index = {drive.index.data, drive.index.size};
    struct input log = {drive.log.data, drive.log.size};
    char *index_bytes = text_of(index);
    char *log_bytes = text_of(log);
    bool is_struck[2] = {false, false};
    while (blows.size > 0) {
        struct blow blow;
        take_bytes(&blows, &blow, sizeof blow);
        blow.kind %= BLOW_KINDS;
        is_struck[blow.kind >= FLIP_BITS_IN_LOG] = true;
        if (blow.kind == CUT_INDEX) {
            index.size = blow.value % drive.index.size;
        } else if (blow.kind == CUT_LOG) {
            log.size = blow.value % drive.log.size;
        } else if (blow.kind == FLIP_BITS_IN_LOG) {
            size_t place = blow.place % drive.log.size;
            log_bytes[place] = (char)(log_bytes[place] ^ blow.value);
        } else {
            strike_page(blow, index_bytes);
        }
    }
    write_scratch_file("index", (struct input){(uint8_t *)index_bytes, index.size});
    write_scratch_file("purges", (struct input){(uint8_t *)log_bytes, log.size});
    free(index_bytes);
    free(log_bytes);
    return !is_struck[0] || !is_struck[1];
}

static kvf_status count_rule(void *census, const struct purge_rule *rule)
{
    ASSERT(rule->generation == 1 && rule->target.bytes[0] < RULES_IN_A_ROUND);
    ((struct census *)census)->rule_count++;
    return KVF_OK;
}

static kvf_status count_run(void *census, uint32_t first_page, const struct run_record *record)
{
    struct run_record written = run_at(first_page);
    ASSERT(!record || (first_page < RUN_PLACES && record->shard_count == written.shard_count &&
                       memcmp(&record->key, &written.key, sizeof written.key) == 0));
    ((struct census *)census)->run_count += record != NULL;
    return KVF_OK;
}

static struct census take_census(const struct records *records)
{
    struct census census = {0};
    struct record_visitor visitor = {&census, .purge = count_rule, .run = count_run};
    ASSERT(records_visit(records, &visitor) == KVF_OK);
    return census;
}

static bool run(struct input input)
{
    if (drive.index.size == 0) {
        set_up();
    }
    bool has_a_copy = damage(input);
    struct records records;
    ASSERT(recovery_open(&records, &drive.directory) == KVF_OK);
    struct census census = take_census(&records);
    ASSERT(census.rule_count == ROUNDS * RULES_IN_A_ROUND || !has_a_copy);
    use(&records, ROUNDS);
    use(&records, ROUNDS + 1);
    records_close(&records);

    ASSERT(records_open(&records, &drive.directory, false) == KVF_OK);
    ASSERT(take_census(&records).rule_count == census.rule_count + 2 * RULES_IN_A_ROUND);
    records_close(&records);
    return census.run_count > 0;
}

static void sow_blows(enum verdict verdict, const struct blow *blows, size_t count)
{
    struct buffer seed = {0};
    buffer_append(&seed, blows, count * sizeof *blows);
    seed_buffer(verdict, &seed);
}

static void sow(void)
{
    sow_blows(ACCEPTED, &(struct blow){FLIP_BITS, .value = 0}, 1);
    sow_blows(ACCEPTED, &(struct blow){ZERO_PAGE, .page = 0}, 1);
    sow_blows(ACCEPTED, &(struct blow){ZERO_PAGE, .page = 1}, 1);
    sow_blows(REFUSED, (struct blow[]){{ZERO_PAGE, .page = 0}, {ZERO_PAGE, .page = 1}}, 2);
    sow_blows(REFUSED, (struct blow[]){{ZERO_PAGE, .page = 0}, {CUT_LOG, .value = 16}}, 2);
    for (unsigned seed = 0, random = 1; seed < SEEDS; seed++) {
        struct blow blows[8];
        size_t count = 1 + seed % COUNT_OF(blows);
        for (size_t i = 0; i < count; i++) {
            blows[i] = (struct blow){(uint8_t)(seed % BLOW_KINDS), (uint8_t)rand_r(&random),
                                     (uint16_t)rand_r(&random), (uint32_t)rand_r(&random)};
        }
        sow_blows(EITHER, blows, count);
    }
}

const struct fuzz_target index_damage_target = {"index_damage", run, sow, .takes_json = false};
