#include "kvstore/disk/records.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "kvstore/core/catalog.h"

_Static_assert(offsetof(struct run_record, shards) == 164 && sizeof(struct recorded_shard) == 12 &&
                   sizeof(struct namespace_shape) == 168 && sizeof(struct purge_rule) == 48,
               "records are part of the format");

// In a buffer of changes, followed by the key and the value. An empty value deletes.
struct change {
    uint32_t table;
    uint32_t key_bytes;
    uint32_t value_bytes;
};

// Just outside LMDB's own codes.
enum {
    ERROR_CUT_SHORT = MDB_KEYEXIST - 1,
    ERROR_DAMAGED = MDB_KEYEXIST - 2,
};

const char *records_error_text(int error)
{
    if (error == ERROR_DAMAGED) {
        return "something else has written to the index file, and damaged it";
    }
    return error == ERROR_CUT_SHORT ? "the index file was cut short" : mdb_strerror(error);
}

static kvf_status status_of(int error)
{
    return error < 0 ? KVF_CORRUPT : KVF_IO_ERROR; // LMDB's own errors are negative
}

static int file_of(const struct records *records)
{
    int fd = -1;
    mdb_env_get_fd(records->environment, &fd);
    return fd;
}

static void read_mapped_bytes(struct records *records)
{
    MDB_envinfo information = {0};
    MDB_stat statistics = {0};
    mdb_env_info(records->environment, &information);
    mdb_env_stat(records->environment, &statistics);
    records->mapped_bytes = ((uint64_t)information.me_last_pgno + 1) * statistics.ms_psize;
}

static bool check_record(void *context, enum record_table table, MDB_val key, MDB_val value)
{
    (void)context;
    return table != TABLE_PURGES || record_read_purge(key, value, &(struct purge_rule){0});
}

// The time is set back a little, so that a write shows even within the same tick of the clock.
static int note_file_time(struct records *records)
{
    struct stat file;
    if (fstat(file_of(records), &file) == 0) {
        struct timespec earlier = {file.st_mtim.tv_sec - 1, file.st_mtim.tv_nsec};
        futimens(file_of(records), (struct timespec[]){{.tv_nsec = UTIME_OMIT}, earlier});
    }
    if (fstat(file_of(records), &file) != 0) {
        return errno;
    }
    records->modified = file.st_mtim;
    return 0;
}

// LMDB reads through a mapping, so it would meet at once whatever another program has done.
static int check_unharmed(const struct records *records)
{
    struct stat file;
    if (fstat(file_of(records), &file) != 0) {
        return errno;
    }
    if ((uint64_t)file.st_size < records->mapped_bytes) {
        return ERROR_CUT_SHORT;
    }
    if (memcmp(&file.st_mtim, &records->modified, sizeof file.st_mtim) == 0) {
        return 0;
    }
    struct index_walk walk = {.take = check_record};
    if (index_file_walk(file_of(records), &walk) != KVF_OK) {
        return ENOMEM;
    }
    return walk.damage[0] != '\0' ? ERROR_DAMAGED : 0;
}

// LMDB does not write a page that a transaction took and freed again. If that was the last one,
// the file is lengthened, so that it does not look cut short.
static int commit_transaction(struct records *records, MDB_txn *transaction)
{
    int error = mdb_txn_commit(transaction);
    if (error != 0) {
        return error;
    }
    read_mapped_bytes(records);
    int fd = file_of(records);
    struct stat file;
    if (fstat(fd, &file) != 0 ||
        ((uint64_t)file.st_size < records->mapped_bytes &&
         (ftruncate(fd, (off_t)records->mapped_bytes) != 0 || fsync(fd) != 0))) {
        return errno;
    }
    return note_file_time(records);
}

static int open_tables(struct records *records, bool writable)
{
    MDB_txn *transaction = NULL;
    int error = mdb_txn_begin(records->environment, NULL, writable ? 0 : MDB_RDONLY, &transaction);
    if (error != 0) {
        return error;
    }
    for (size_t i = 0; i < RECORD_TABLES && error == 0; i++) {
        error = mdb_dbi_open(transaction, record_table_names[i], writable ? MDB_CREATE : 0,
                             &records->tables[i]);
    }
    if (error != 0) {
        mdb_txn_abort(transaction);
        return error;
    }
    return writable ? commit_transaction(records, transaction) : mdb_txn_commit(transaction);
}

// Keeps the file from children that exec, and has its room set aside in case the disk fills.
static void tend_file(const struct records *records, uint64_t reserved_bytes)
{
    int fd = file_of(records);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    struct stat file;
    if (reserved_bytes == 0 || fstat(fd, &file) != 0) {
        return;
    }
    // Truncating a file to its own size releases what a larger budget set aside beyond its end.
    if ((uint64_t)file.st_blocks * S_BLKSIZE > reserved_bytes && ftruncate(fd, file.st_size) != 0) {
        LOG_WARNING("cannot release the index's spare room: %s", error_text(errno));
    }
    fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)reserved_bytes);
}

// A file that is not there is for LMDB to make.
static kvf_status check_file(const char *path)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) {
        return errno == ENOENT ? KVF_OK
                               : FAIL(KVF_IO_ERROR, "cannot open %s: %s", path, error_text(errno));
    }
    struct index_walk walk = {.take = check_record};
    kvf_status status = index_file_walk(fd, &walk);
    close_fd(&fd);
    if (status != KVF_OK) {
        return FAIL(status, "cannot read %s: %s", path, kvf_last_error());
    }
    return walk.damage[0] ? FAIL(KVF_CORRUPT, "%s is damaged: %s", path, walk.damage) : KVF_OK;
}

kvf_status records_open(struct records *records, const struct directory *directory, bool writable)
{
    *records = (struct records){0};
    struct path path = directory_index_path(directory);
    TRY(check_file(path.text));
    struct stat file = {0};
    stat(path.text, &file);
    // Only address space. It is ample because a transaction copies the pages that it changes.
    uint64_t map_bytes = 4 * MAX(directory->index_bytes, (uint64_t)file.st_size) + 64 * MIB;
    unsigned flags = MDB_NOSUBDIR | MDB_NOLOCK | (writable ? 0 : MDB_RDONLY);

    int error = mdb_env_create(&records->environment);
    if (error == 0) {
        mdb_env_set_maxdbs(records->environment, RECORD_TABLES);
        mdb_env_set_mapsize(records->environment, round_up(map_bytes, MIB));
        error = mdb_env_open(records->environment, path.text, flags, 0600);
    }
    if (error == 0) {
        tend_file(records, directory->index_bytes / 2);
        error = open_tables(records, writable);
    }
    if (error != 0) {
        return FAIL(status_of(error), "cannot open %s: %s", path.text, records_error_text(error));
    }
    return KVF_OK;
}

void records_close(struct records *records)
{
    if (records->environment) {
        mdb_env_close(records->environment);
    }
    records->environment = NULL;
    purge_log_close(&records->purge_log);
}

uint64_t records_run_count(const struct records *records)
{
    MDB_txn *transaction = NULL;
    MDB_stat statistics = {0};
    if (mdb_txn_begin(records->environment, NULL, MDB_RDONLY, &transaction) == 0) {
        mdb_stat(transaction, records->tables[TABLE_RUNS], &statistics);
        mdb_txn_abort(transaction);
    }
    return statistics.ms_entries;
}

// Every value ends in an XXH3 of the rest. Returns the size of the rest, or 0 if it is damaged.
static size_t verified_size(const MDB_val *value)
{
    uint64_t checksum = 0;
    if (value->mv_size <= sizeof checksum) {
        return 0;
    }
    size_t size = value->mv_size - sizeof checksum;
    memcpy(&checksum, (const char *)value->mv_data + size, sizeof checksum);
    return checksum == XXH3_64bits(value->mv_data, size) ? size : 0;
}

bool record_read_purge(MDB_val key, MDB_val value, struct purge_rule *rule)
{
    if (verified_size(&value) != sizeof *rule) {
        return false;
    }
    memcpy(rule, value.mv_data, sizeof *rule);
    return key.mv_size == sizeof rule->target &&
           memcmp(key.mv_data, &rule->target, key.mv_size) == 0;
}

static size_t run_bytes(uint32_t shard_count)
{
    return offsetof(struct run_record, shards) + shard_count * sizeof(struct recorded_shard);
}

static kvf_status visit_run(const struct record_visitor *visitor, const MDB_val *key,
                            const void *value, size_t size)
{
    uint32_t first_page = 0;
    memcpy(&first_page, key->mv_data, MIN(key->mv_size, sizeof first_page));
    first_page = ntohl(first_page);
    struct run_record record;
    bool sound = size >= run_bytes(1) && size <= sizeof record;
    if (sound) {
        memcpy(&record, value, size);
        sound = size == run_bytes(record.shard_count) && record.first_page == first_page;
    }
    return visitor->run(visitor->context, first_page, sound ? &record : NULL);
}

static kvf_status visit_record(const struct record_visitor *visitor, enum record_table table,
                               const MDB_val *key, const MDB_val *value)
{
    const char *bytes = value->mv_data; // LMDB aligns it to 2 bytes only
    size_t size = verified_size(value);
    struct purge_rule rule;
    struct namespace_shape shape;
    if (table == TABLE_RUNS) {
        return visit_run(visitor, key, bytes, size);
    }
    if (table == TABLE_PURGES && record_read_purge(*key, *value, &rule)) {
        return visitor->purge(visitor->context, &rule);
    }
    if (table == TABLE_SPACES && size > sizeof shape && bytes[size - 1] == '\0') {
        memcpy(&shape, bytes, sizeof shape);
        return shape_is_valid(&shape)
                   ? visitor->space(visitor->context, &shape, bytes + sizeof shape)
                   : KVF_OK;
    }
    return KVF_OK;
}

static kvf_status visit_table(const struct records *records, enum record_table table,
                              const struct record_visitor *visitor)
{
    MDB_txn *transaction = NULL;
    MDB_cursor *cursor = NULL;
    int error = mdb_txn_begin(records->environment, NULL, MDB_RDONLY, &transaction);
    error = error != 0 ? error : mdb_cursor_open(transaction, records->tables[table], &cursor);
    kvf_status status = KVF_OK;
    while (error == 0 && status == KVF_OK) {
        MDB_val key;
        MDB_val value;
        error = mdb_cursor_get(cursor, &key, &value, MDB_NEXT);
        status = error == 0 ? visit_record(visitor, table, &key, &value) : KVF_OK;
    }
    mdb_cursor_close(cursor);
    mdb_txn_abort(transaction);
    if (error != 0 && error != MDB_NOTFOUND) {
        return FAIL(status_of(error), "cannot read the index: %s", mdb_strerror(error));
    }
    return status;
}

kvf_status records_visit(const struct records *records, const struct record_visitor *visitor)
{
    TRY(visitor->purge ? visit_table(records, TABLE_PURGES, visitor) : KVF_OK);
    TRY(visitor->space ? visit_table(records, TABLE_SPACES, visitor) : KVF_OK);
    return visitor->run ? visit_table(records, TABLE_RUNS, visitor) : KVF_OK;
}

// The value is `head` and then `text`, if there is any. With no `head` it is a deletion.
static void add_change(struct buffer *changes, enum record_table table, MDB_val key, MDB_val head,
                       const char *text)
{
    size_t text_bytes = text ? strlen(text) + 1 : 0;
    size_t size = head.mv_size + text_bytes;
    struct change change = {table, (uint32_t)key.mv_size,
                            (uint32_t)(size > 0 ? size + sizeof(uint64_t) : 0)};
    BUFFER_PUSH(changes, change);
    buffer_append(changes, key.mv_data, key.mv_size);
    buffer_append(changes, head.mv_data, head.mv_size);
    buffer_append(changes, text, text_bytes);
    if (size > 0 && !changes->failed) {
        uint64_t checksum = XXH3_64bits((const char *)changes->data + changes->size - size, size);
        BUFFER_PUSH(changes, checksum);
    }
}

#define BYTES_OF(pointer) ((MDB_val){sizeof *(pointer), (void *)(pointer)})

// Keys are big-endian, so that LMDB sorts them as the file does.
void changes_put_run(struct buffer *changes, const struct run_record *record)
{
    uint32_t key = htonl(record->first_page);
    add_change(changes, TABLE_RUNS, BYTES_OF(&key),
               (MDB_val){run_bytes(record->shard_count), (void *)record}, NULL);
}

void changes_delete_run(struct buffer *changes, uint32_t first_page)
{
    uint32_t key = htonl(first_page);
    add_change(changes, TABLE_RUNS, BYTES_OF(&key), (MDB_val){0}, NULL);
}

void changes_put_space(struct buffer *changes, const struct namespace_shape *shape,
                       const char *description)
{
    add_change(changes, TABLE_SPACES, BYTES_OF(&shape->id), BYTES_OF(shape), description);
}

void changes_delete_space(struct buffer *changes, const kvf_digest *id)
{
    add_change(changes, TABLE_SPACES, BYTES_OF(id), (MDB_val){0}, NULL);
}

void changes_put_purge(struct buffer *changes, const struct purge_rule *rule)
{
    add_change(changes, TABLE_PURGES, BYTES_OF(&rule->target), BYTES_OF(rule), NULL);
}

bool changes_copy_record(struct buffer *changes, enum record_table table, MDB_val key,
                         MDB_val value)
{
    value.mv_size = verified_size(&value);
    if (value.mv_size > 0) {
        add_change(changes, table, key, value, NULL);
    }
    return value.mv_size > 0;
}

// Returns its table.
static enum record_table next_change(const struct buffer *changes, size_t *position, MDB_val *key,
                                     MDB_val *value)
{
    char *bytes = (char *)changes->data + *position;
    struct change change;
    memcpy(&change, bytes, sizeof change);
    *key = (MDB_val){change.key_bytes, bytes + sizeof change};
    *value = (MDB_val){change.value_bytes, bytes + sizeof change + change.key_bytes};
    *position += sizeof change + change.key_bytes + change.value_bytes;
    return change.table;
}

static int log_purges(struct purge_log *log, const struct buffer *changes)
{
    struct buffer rules = {0};
    for (size_t position = 0; log->is_open && position < changes->size;) {
        MDB_val key;
        MDB_val value;
        if (next_change(changes, &position, &key, &value) == TABLE_PURGES) {
            buffer_append(&rules, value.mv_data, sizeof(struct purge_rule));
        }
    }
    size_t count = BUFFER_COUNT(rules, struct purge_rule);
    int error = rules.failed ? ENOMEM : count > 0 ? purge_log_append(log, rules.data, count) : 0;
    buffer_free(&rules);
    return error;
}

int records_commit(struct records *records, const struct buffer *changes)
{
    MDB_txn *transaction = NULL;
    int error = changes->failed ? ENOMEM : log_purges(&records->purge_log, changes);
    error = error != 0 ? error : check_unharmed(records);
    error = error != 0 ? error : mdb_txn_begin(records->environment, NULL, 0, &transaction);
    for (size_t position = 0; position < changes->size && error == 0;) {
        MDB_val key;
        MDB_val value;
        MDB_dbi table = records->tables[next_change(changes, &position, &key, &value)];
        error = value.mv_size > 0 ? mdb_put(transaction, table, &key, &value, 0)
                                  : mdb_del(transaction, table, &key, NULL);
        error = error == MDB_NOTFOUND ? 0 : error;
    }
    if (error != 0) {
        mdb_txn_abort(transaction);
        return error;
    }
    return commit_transaction(records, transaction);
}
