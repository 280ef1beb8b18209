// The records of a drive, with checksums that hold whatever they say, and its FORMAT file. They
// are read by `kvferry check` and by a store, whose clients then take the remaining steps.
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include <xxhash.h>

#include "kvstore/disk/check.h"
#include "kvstore/disk/recovery.h"
#include "tests/fuzz/support/node.h"

#define DISK_BYTES (2 * MIB)

// The cue's type is the table, and its id a run's key.
enum disk_action {
    PUT_RECORD = NODE_ACTIONS,
    WRITE_FORMAT,
    ACTIONS
};

// The key of a namespace or a rule is its start.
static void put_record(struct buffer *changes, struct cue cue, struct input body)
{
    enum record_table table = cue.type % RECORD_TABLES;
    uint8_t key[sizeof(kvf_digest)] = {0, 0, 0, cue.id};
    if (table != TABLE_RUNS) {
        take_bytes(&(struct input){body.bytes, body.size}, key, sizeof key);
    }
    uint64_t checksum = XXH3_64bits(body.bytes, body.size);
    struct buffer value = {0};
    buffer_append(&value, body.bytes, body.size);
    BUFFER_PUSH(&value, checksum);
    changes_copy_record(changes, table,
                        (MDB_val){table == TABLE_RUNS ? sizeof(uint32_t) : sizeof key, key},
                        (MDB_val){value.size, value.data});
    buffer_free(&value);
}

static void write_drive(struct input script)
{
    unlink(scratch_path("index").text);
    unlink(scratch_path("purges").text);
    static const char format[] = "kvferry disk format 1\n";
    write_scratch_file("FORMAT", (struct input){(const uint8_t *)format, strlen(format)});
    struct directory directory;
    struct records records;
    ASSERT(directory_claim(&directory, scratch_folder()) == KVF_OK);
    ASSERT(directory_prepare(&directory, DISK_BYTES) == KVF_OK);
    ASSERT(records_open(&records, &directory, true) == KVF_OK);
    struct buffer changes = {0};
    struct cue cue;
    struct input body;
    while (take_step(&script, &cue, &body)) {
        if (cue.action % ACTIONS == PUT_RECORD) {
            put_record(&changes, cue, body);
        } else if (cue.action % ACTIONS == WRITE_FORMAT) {
            write_scratch_file("FORMAT", body);
        }
    }
    ASSERT(records_commit(&records, &changes) == 0);
    buffer_free(&changes);
    records_close(&records);
    directory_close(&directory);
}

static void check_progress(void *context, const struct check_report *report)
{
    ASSERT(report->checked_records <= report->total_records);
}

static void check_damage(void *context, uint64_t offset, const kvf_digest *key, const char *what)
{
    ASSERT(*what != '\0');
}

static void await_drive(const struct store *store)
{
    while (store->disk.drives->job_count > 0) {
        poll(NULL, 0, 1);
        node_settle();
    }
}

static bool run(struct input script)
{
    write_drive(script);
    struct check_options options = {.progress = check_progress, .damage = check_damage};
    struct check_report report;
    is_accepted(check_directory(scratch_folder(), &options, &report));

    struct store_config config = node_config();
    config.disks = (struct text_list){{scratch_folder()}, .count = 1};
    config.disk_bytes = DISK_BYTES;
    config.discard_unknown_format = true;
    const struct store *store = node_open(&config);
    const struct drive *drive = store->disk.drives;
    ASSERT(store_occupancy(store).used_bytes[TIER_DISK] + drive->extents.free_pages * PAGE_BYTES ==
           drive->directory.data_bytes);
    struct cue cue;
    struct input body;
    while (take_step(&script, &cue, &body)) {
        cue.action %= ACTIONS;
        if (cue.action < NODE_ACTIONS) {
            node_act(cue, body);
            await_drive(store);
        }
    }
    ASSERT(!drive->failed);
    return node_close();
}

static void add_run(struct buffer *script, uint8_t chunk, uint8_t first_page, uint64_t generation)
{
    struct run_record record = {sample_key(chunk),
                                sample_key(chunk - 1),
                                sample_shape.id,
                                sample_origin,
                                generation,
                                .last_use = chunk,
                                .first_page = first_page,
                                .token_count = SAMPLE_CHUNK_TOKENS,
                                .shard_count = SAMPLE_GROUPS * SAMPLE_HEADS};
    for (uint16_t i = 0; i < record.shard_count; i++) {
        record.shards[i] =
            (struct recorded_shard){1, i / SAMPLE_HEADS, i % SAMPLE_HEADS, 0, SAMPLE_LAYERS};
    }
    add_cue(script, PUT_RECORD, TABLE_RUNS, first_page);
    buffer_append(script, &record,
                  (size_t)((char *)&record.shards[record.shard_count] - (char *)&record));
}

// Two chunks are fetched from it, and a third is stored.
static void sow_drive(enum verdict verdict, uint64_t purge_generation, const char *format)
{
    struct buffer script = {0};
    add_cue(&script, WRITE_FORMAT, 0, 0);
    buffer_append(&script, format, strlen(format));
    add_cue(&script, PUT_RECORD, TABLE_SPACES, 0);
    BUFFER_PUSH(&script, sample_shape);
    buffer_append(&script, "{}", sizeof "{}");
    add_cue(&script, PUT_RECORD, TABLE_PURGES, 0);
    APPEND(&script, struct purge_rule, sample_origin.salt, purge_generation, 0);
    add_run(&script, 1, 0, 5);
    add_run(&script, 2, 250, 5);
    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, CLIENT_SENDS, MESSAGE_LOOKUP, 8);
    append_lookup(&script, 2);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FETCH, 9);
    append_fetch(&script, 2);
    add_store(&script, 3, PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FLUSH, 10);
    seed_buffer(verdict, &script);
}

static void sow(void)
{
    sow_drive(ACCEPTED, 0, "kvferry disk format 1\r\n");
    sow_drive(REFUSED, 6, "kvferry disk format 1");
    sow_drive(REFUSED, 0, "kvferry disk format 2\n");
}

const struct fuzz_target disk_records_target = {"disk_records", run, sow, .takes_json = false};
