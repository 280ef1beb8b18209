// A drive's index, in LMDB. docs/formats.md lists the records.
// One thread at a time uses it: the store's while it opens, and then the drive's committer.
#ifndef KVFERRY_KVSTORE_DISK_RECORDS_H
#define KVFERRY_KVSTORE_DISK_RECORDS_H

#include <time.h>

#include "kvstore/disk/directory.h"
#include "kvstore/disk/index_file.h"
#include "kvstore/disk/purge_log.h"

enum {
    MAX_RECORD_SHARDS = 128
};

struct recorded_shard {
    uint32_t page_count;
    uint16_t group;
    uint16_t head;
    uint16_t first_layer;
    uint16_t layer_count;
};

// Shards of one chunk that lie end to end in the data file. Only those in use are stored.
struct run_record {
    kvf_digest key;
    kvf_digest parent;
    kvf_digest namespace_id;
    struct origin origin;
    uint64_t generation; // of the last purge before it was written
    uint64_t last_use;
    uint32_t first_page;
    uint16_t anchor;
    uint16_t unused;
    uint16_t token_count;
    uint16_t shard_count;
    struct recorded_shard shards[MAX_RECORD_SHARDS];
};

struct records {
    MDB_env *environment;
    MDB_dbi tables[RECORD_TABLES];
    uint64_t mapped_bytes;      // LMDB may touch this much of the file
    struct timespec modified;   // the file's time, unless someone else has written to it
    struct purge_log purge_log; // which recovery_open opens
};

// Each is optional. Runs come in the order of the file. A run that fails its own checksum comes
// with `record` NULL; other such records are passed over.
struct record_visitor {
    void *context;
    kvf_status (*purge)(void *context, const struct purge_rule *rule);
    kvf_status (*space)(void *context, const struct namespace_shape *shape,
                        const char *description);
    kvf_status (*run)(void *context, uint32_t first_page, const struct run_record *record);
};

// KVF_CORRUPT if the file is damaged, which LMDB then never sees. Close it whatever is returned.
kvf_status records_open(struct records *records, const struct directory *directory, bool writable);
void records_close(struct records *records);
uint64_t records_run_count(const struct records *records);
kvf_status records_visit(const struct records *records, const struct record_visitor *visitor);

// For a record that index_file_walk gives. False if it is damaged.
bool record_read_purge(MDB_val key, MDB_val value, struct purge_rule *rule);

// Changes are gathered in a buffer, and applied in order in one durable transaction.
void changes_put_run(struct buffer *changes, const struct run_record *record);
void changes_delete_run(struct buffer *changes, uint32_t first_page);
void changes_put_space(struct buffer *changes, const struct namespace_shape *shape,
                       const char *description);
void changes_delete_space(struct buffer *changes, const kvf_digest *id);
void changes_put_purge(struct buffer *changes, const struct purge_rule *rule);

// Of a record that index_file_walk gives. False if it is damaged, and so left out.
bool changes_copy_record(struct buffer *changes, enum record_table table, MDB_val key,
                         MDB_val value);

// Returns 0, or an error for records_error_text.
int records_commit(struct records *records, const struct buffer *changes);

// Takes an errno too.
const char *records_error_text(int error);

#endif
