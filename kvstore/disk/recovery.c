// A run that a damaged index still has may be stale. That costs a miss, unless it was purged. So
// runs are kept only if one of the two files is known to have every rule.
#include "kvstore/disk/recovery.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"

#define BATCH_BYTES (16 * MIB)

struct mending {
    struct records *records;
    const struct directory *directory;
    struct path index_path;
    struct path log_path;
    struct purge_log_contents log;
    struct purge_rules indexed; // the index's rules
    kvf_status status;          // of a walk's callbacks

    struct buffer changes;
    uint64_t kept_counts[RECORD_TABLES];
};

static kvf_status commit(struct mending *mending)
{
    bool has_changes = mending->changes.size > 0 || mending->changes.failed;
    int error = has_changes ? records_commit(mending->records, &mending->changes) : 0;
    buffer_clear(&mending->changes);
    if (error != 0) {
        return FAIL(KVF_IO_ERROR, "cannot write %s: %s", mending->index_path.text,
                    records_error_text(error));
    }
    return KVF_OK;
}

// ---- Purge rules ----

static bool holds(const struct purge_rules *rules, const struct purge_rule *rule)
{
    const struct purge_rule *held = purge_rules_find(rules, &rule->target);
    return held && held->generation >= rule->generation &&
           held->shared_generation >= rule->shared_generation;
}

// Afterwards the log is whole, and has the index's rules too.
static kvf_status complete_log(struct mending *mending)
{
    struct purge_log_contents *log = &mending->log;
    bool is_stale = log->state != PURGE_LOG_WHOLE || log->has_loose_end;
    const struct purge_rule *rules = mending->indexed.sorted.data;
    for (size_t i = 0; i < BUFFER_COUNT(mending->indexed.sorted, struct purge_rule); i++) {
        is_stale |= !holds(&log->rules, &rules[i]);
        TRY(purge_rules_add(&log->rules, &rules[i]));
    }
    uint64_t rule_count = BUFFER_COUNT(log->rules.sorted, struct purge_rule);
    if (is_stale || log->entry_count > 2 * rule_count) {
        TRY(purge_log_write(mending->log_path.text, &log->rules));
        *log = (struct purge_log_contents){PURGE_LOG_WHOLE, log->rules, .entry_count = rule_count};
    }
    return KVF_OK;
}

static kvf_status complete_index(struct mending *mending)
{
    const struct purge_rule *rules = mending->log.rules.sorted.data;
    for (size_t i = 0; i < BUFFER_COUNT(mending->log.rules.sorted, struct purge_rule); i++) {
        if (!holds(&mending->indexed, &rules[i])) {
            changes_put_purge(&mending->changes, &rules[i]);
        }
    }
    return commit(mending);
}

static kvf_status note_rule(void *context, const struct purge_rule *rule)
{
    return purge_rules_add(&((struct mending *)context)->indexed, rule);
}

// ---- A damaged index ----

static bool salvage_rule(void *context, enum record_table table, MDB_val key, MDB_val value)
{
    struct mending *mending = context;
    struct purge_rule rule;
    if (table != TABLE_PURGES) {
        return true;
    }
    bool is_legible = record_read_purge(key, value, &rule);
    if (is_legible && mending->status == KVF_OK) {
        mending->status = note_rule(mending, &rule);
    }
    return is_legible;
}

// A run is of no use without a namespace.
static bool copy_record(void *context, enum record_table table, MDB_val key, MDB_val value)
{
    struct mending *mending = context;
    bool is_wanted =
        table == TABLE_SPACES || (table == TABLE_RUNS && mending->kept_counts[TABLE_SPACES] > 0);
    if (is_wanted && mending->status == KVF_OK &&
        changes_copy_record(&mending->changes, table, key, value)) {
        mending->kept_counts[table]++;
        mending->status = mending->changes.size >= BATCH_BYTES ? commit(mending) : KVF_OK;
    }
    return true;
}

static kvf_status remove_index(struct mending *mending)
{
    records_close(mending->records);
    if ((unlink(mending->index_path.text) != 0 && errno != ENOENT) ||
        fsync(mending->directory->fd) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot remove %s: %s", mending->index_path.text,
                    error_text(errno));
    }
    return KVF_OK;
}

static kvf_status start_empty(struct mending *mending)
{
    TRY(remove_index(mending));
    memset(mending->kept_counts, 0, sizeof mending->kept_counts);
    buffer_clear(&mending->indexed.sorted);
    buffer_clear(&mending->changes);
    return records_open(mending->records, mending->directory, true);
}

// The old file has no name by now. A crash meanwhile leaves a sound index with a part of the runs.
static kvf_status copy_records(struct mending *mending, int old_fd)
{
    struct index_walk walk = {copy_record, .context = mending};
    TRY(start_empty(mending));
    TRY(index_file_walk(old_fd, &walk));
    TRY(mending->status);
    return commit(mending);
}

// `*old_fd` is -1 if there is no index.
static kvf_status rebuild(struct mending *mending, int *old_fd, const char *cause)
{
    struct index_walk walk = {salvage_rule, .context = mending, .may_lack[TABLE_PURGES] = true};
    TRY(*old_fd >= 0 ? index_file_walk(*old_fd, &walk) : KVF_OK);
    TRY(mending->status);
    bool has_every_rule = mending->log.state == PURGE_LOG_WHOLE || !walk.may_lack[TABLE_PURGES];
    if (!has_every_rule) {
        TRY(remove_index(mending)); // before the log looks whole again
        close_fd(old_fd);
        LOG_ERROR("%s is %s too, so purges may be forgotten. Repeat any that a peer or another "
                  "drive may have missed",
                  mending->log_path.text,
                  mending->log.state == PURGE_LOG_MISSING ? "missing" : "damaged");
    }
    TRY(complete_log(mending));
    if (*old_fd >= 0 && copy_records(mending, *old_fd) != KVF_OK) {
        LOG_WARNING("cannot rebuild the index: %s", kvf_last_error());
        close_fd(old_fd); // it may be its room that was lacking
    }
    TRY(*old_fd < 0 ? start_empty(mending) : KVF_OK);
    if (mending->kept_counts[TABLE_RUNS] == 0) {
        LOG_WARNING("%s. The drive starts empty", cause);
    } else {
        LOG_WARNING("%s. It was rebuilt from the %" PRIu64 " records that are legible", cause,
                    mending->kept_counts[TABLE_RUNS]);
    }
    return KVF_OK;
}

static kvf_status open_index(struct mending *mending)
{
    const char *path = mending->index_path.text;
    bool is_lost =
        mending->log.state != PURGE_LOG_MISSING && access(path, F_OK) != 0 && errno == ENOENT;
    kvf_status status = is_lost ? FAIL(KVF_CORRUPT, "%s is missing", path)
                                : records_open(mending->records, mending->directory, true);
    if (status == KVF_OK) {
        if (mending->log.state == PURGE_LOG_DAMAGED) {
            LOG_WARNING("%s is damaged, and is written anew from the index",
                        mending->log_path.text);
        }
        return records_visit(mending->records,
                             &(struct record_visitor){mending, .purge = note_rule});
    }
    TRY(status == KVF_CORRUPT ? KVF_OK : status);
    struct path cause = path_format("%s", kvf_last_error());
    int fd = is_lost ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 && !is_lost) {
        return FAIL(KVF_IO_ERROR, "cannot open %s: %s", path, error_text(errno));
    }
    status = rebuild(mending, &fd, cause.text);
    close_fd(&fd);
    return status;
}

static kvf_status mend(struct mending *mending)
{
    TRY(purge_log_read(mending->log_path.text, &mending->log));
    TRY(open_index(mending));
    TRY(complete_log(mending));
    TRY(complete_index(mending));
    return purge_log_open(&mending->records->purge_log, mending->log_path.text,
                          mending->log.entry_count);
}

kvf_status recovery_open(struct records *records, const struct directory *directory)
{
    *records = (struct records){0};
    struct mending mending = {records, directory, directory_index_path(directory),
                              .log_path = directory_purge_log_path(directory)};
    kvf_status status = mend(&mending);
    buffer_free(&mending.log.rules.sorted);
    buffer_free(&mending.indexed.sorted);
    buffer_free(&mending.changes);
    return status;
}
