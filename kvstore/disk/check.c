#include "kvstore/disk/check.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/status.h"
#include "kernels/kv/shard.h"
#include "kvstore/core/catalog.h"
#include "kvstore/disk/recovery.h"

struct checker {
    const struct check_options *options;
    struct check_report *report;
    struct directory directory;
    struct records records;
    struct catalog catalog;
    struct buffer deletions;
    uint8_t *shard; // aligned for O_DIRECT
    uint64_t shard_capacity;
};

// Sets `*damage` to what is wrong with the shard, if anything.
static kvf_status check_shard(struct checker *checker, uint64_t offset, uint64_t size,
                              const struct shard_identity *identity, const char **damage)
{
    if (offset + size > checker->directory.data_bytes) {
        *damage = "the data file ends before it";
        return KVF_OK;
    }
    if (size > checker->shard_capacity) {
        free(checker->shard);
        checker->shard = aligned_alloc(PAGE_BYTES, size);
        checker->shard_capacity = checker->shard ? size : 0;
        TRY(checker->shard ? KVF_OK : FAIL_NO_MEMORY());
    }
    ssize_t result = pread(checker->directory.data_fd, checker->shard, size, (off_t)offset);
    if (result != (ssize_t)size) {
        *damage = result < 0 ? error_text(errno) : "the read came short";
    } else {
        kvf_status status = shard_verify(checker->shard, size, identity);
        TRY(status == KVF_NO_MEMORY ? FAIL_NO_MEMORY() : KVF_OK);
        *damage = status == KVF_OK ? NULL : "a checksum fails";
    }
    checker->report->checked_shards++;
    checker->report->checked_bytes += size;
    return KVF_OK;
}

static kvf_status note_space(void *context, const struct namespace_shape *shape,
                             const char *description)
{
    struct checker *checker = context;
    return catalog_add(&checker->catalog, shape, description) ? KVF_OK : FAIL_NO_MEMORY();
}

static kvf_status check_run(void *context, uint32_t first_page, const struct run_record *record)
{
    struct checker *checker = context;
    const struct check_options *options = checker->options;
    const char *damage = record ? NULL : "its record in the index is damaged";
    if (record && !catalog_find(&checker->catalog, &record->namespace_id)) {
        damage = "the record of its namespace is damaged or missing";
    }
    uint64_t offset = (uint64_t)first_page * PAGE_BYTES;
    for (uint32_t i = 0; !damage && i < record->shard_count; i++) {
        const struct recorded_shard *shard = &record->shards[i];
        struct shard_identity identity = {record->key,        shard->group,
                                          shard->head,        shard->first_layer,
                                          shard->layer_count, record->token_count};
        uint64_t size = (uint64_t)shard->page_count * PAGE_BYTES;
        TRY(check_shard(checker, offset, size, &identity, &damage));
        offset += damage ? 0 : size;
    }
    if (damage) {
        checker->report->damaged_records++;
        changes_delete_run(&checker->deletions, first_page);
        options->damage(options->context, offset, record ? &record->key : NULL, damage);
    }
    checker->report->checked_records++;
    options->progress(options->context, checker->report);
    return KVF_OK;
}

static kvf_status open_unchanged(struct checker *checker)
{
    TRY(records_open(&checker->records, &checker->directory, false));
    struct path path = directory_purge_log_path(&checker->directory);
    struct purge_log_contents log = {0};
    kvf_status status = purge_log_read(path.text, &log);
    buffer_free(&log.rules.sorted);
    TRY(status);
    return log.state == PURGE_LOG_DAMAGED ? FAIL(KVF_CORRUPT, "%s is damaged", path.text) : KVF_OK;
}

static kvf_status check_records(struct checker *checker)
{
    TRY(checker->options->repair ? recovery_open(&checker->records, &checker->directory)
                                 : open_unchanged(checker));
    checker->report->total_records = records_run_count(&checker->records);
    struct record_visitor visitor = {checker, .space = note_space, .run = check_run};
    return records_visit(&checker->records, &visitor);
}

static kvf_status run_check(struct checker *checker, const char *path)
{
    TRY(directory_claim(&checker->directory, path));
    if (checker->directory.state != DIRECTORY_CURRENT) {
        return KVF_UNSUPPORTED; // directory_claim has said why
    }
    TRY(directory_open_data(&checker->directory));
    kvf_status status = check_records(checker);
    if (status == KVF_CORRUPT) {
        return FAIL(status, "%s. The store rebuilds it when it starts, and --repair does so now",
                    kvf_last_error());
    }
    TRY(status);
    bool repairs = checker->options->repair && checker->report->damaged_records > 0;
    int error = repairs ? records_commit(&checker->records, &checker->deletions) : 0;
    if (error != 0) {
        return FAIL(KVF_IO_ERROR, "cannot change the index of %s: %s", path,
                    records_error_text(error));
    }
    return KVF_OK;
}

kvf_status check_directory(const char *path, const struct check_options *options,
                           struct check_report *report)
{
    *report = (struct check_report){0};
    struct checker checker = {.options = options, .report = report};
    kvf_status status = run_check(&checker, path);
    records_close(&checker.records);
    directory_close(&checker.directory);
    catalog_clear(&checker.catalog);
    buffer_free(&checker.deletions);
    free(checker.shard);
    return status;
}
