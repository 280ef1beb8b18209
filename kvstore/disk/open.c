// Opens the drives and reads their indexes back into the store.
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/status.h"
#include "kvstore/core/residency.h"
#include "kvstore/disk/recovery.h"

// A damaged record must not run the clock out of its bits.
#define LATEST_RECOVERED_USE ((uint64_t)1 << 45)
#define ORDER_SPANS (1U << 16)

// One pass over a drive's index.
struct scan {
    struct store *store;
    struct drive *drive;
    uint32_t next_page; // all before it is in use, or has been given to the allocator
    uint64_t unusable_count;
};

kvf_status disk_tier_claim(struct disk_tier *disk, const struct store_config *config)
{
    TAILQ_INIT(&disk->queue);
    TAILQ_INIT(&disk->writes);
    disk->write_due_ns = NO_DEADLINE;
    disk->stall_timeout_ns = config->stall_timeout_ms * NS_PER_MS;
    disk->drives = calloc(config->disks.count + 1, sizeof *disk->drives);
    if (!disk->drives) {
        return FAIL_NO_MEMORY();
    }
    for (size_t i = 0; i < config->disks.count; i++) {
        TRY(make_directories(config->disks.items[i]));
        struct directory *directory = &disk->drives[disk->drive_count++].directory;
        TRY(directory_claim(directory, config->disks.items[i]));
        if (directory->state == DIRECTORY_FOREIGN && !config->discard_unknown_format) {
            return FAIL(KVF_UNSUPPORTED,
                        "%s. It was left as it is: name another directory, or "
                        "pass --discard-unknown-format to empty it",
                        kvf_last_error());
        }
    }
    return KVF_OK;
}

static uint32_t page_count_of(const struct drive *drive)
{
    return (uint32_t)(drive->directory.data_bytes / PAGE_BYTES);
}

static uint8_t number_of(const struct scan *scan)
{
    return (uint8_t)(scan->drive - scan->store->disk.drives);
}

static kvf_status take_purge(void *context, const struct purge_rule *rule)
{
    return purge_rules_add(&((struct scan *)context)->store->purges, rule);
}

static kvf_status take_space(void *context, const struct namespace_shape *shape,
                             const char *description)
{
    struct scan *scan = context;
    struct space *space = catalog_add(&scan->store->catalog, shape, description);
    if (!space) {
        return FAIL_NO_MEMORY();
    }
    space->recorded_drives |= 1U << number_of(scan);
    return KVF_OK;
}

static bool is_usable(const struct scan *scan, const struct run_record *record,
                      const struct space *space)
{
    uint64_t end_page = record->first_page;
    for (const struct recorded_shard *shard = record->shards;
         shard < record->shards + record->shard_count; shard++) {
        struct shard_run run = {.group = shard->group,
                                .first_head = shard->head,
                                .head_count = 1,
                                .first_layer = shard->first_layer,
                                .layer_count = shard->layer_count,
                                .token_count = record->token_count};
        if (shard->page_count == 0 || !shape_holds(&space->shape, &run)) {
            return false;
        }
        end_page += shard->page_count;
    }
    return record->first_page >= scan->next_page && end_page <= page_count_of(scan->drive) &&
           !digest_equal(&record->key, &record->parent) &&
           index_has_room(&scan->store->index, 1, record->shard_count);
}

static void free_up_to(struct scan *scan, uint32_t page)
{
    extents_give(&scan->drive->extents, scan->next_page, page - scan->next_page);
    scan->next_page = page;
}

static void add_shards(struct scan *scan, struct chunk *chunk, const struct run_record *record)
{
    free_up_to(scan, record->first_page);
    for (uint32_t i = 0; i < record->shard_count; i++) {
        const struct recorded_shard *recorded = &record->shards[i];
        struct shard shard = {
            .page_count = recorded->page_count,
            .first_page[TIER_DISK] = scan->next_page,
            .head = recorded->head,
            .first_layer = recorded->first_layer,
            .layer_count = recorded->layer_count,
            .group = (uint8_t)recorded->group,
            .drive = number_of(scan),
            .flags = SHARD_ON_DISK | (i == 0 ? SHARD_RECORDED : 0),
        };
        index_add_shard(&scan->store->index, chunk, shard);
        scan->next_page += shard.page_count;
        residency_count(scan->store, chunk, &shard, TIER_DISK);
    }
    scan->drive->record_count++;
    scan->drive->shard_count += record->shard_count;
}

static kvf_status take_run(void *context, uint32_t first_page, const struct run_record *record)
{
    struct scan *scan = context;
    struct store *store = scan->store;
    if (scan->drive->directory.lost_data) {
        changes_delete_run(&scan->drive->changes, first_page);
        return KVF_OK;
    }
    struct space *space = record ? catalog_find(&store->catalog, &record->namespace_id) : NULL;
    bool is_purged =
        record && record->generation <
                      purge_rules_latest(&store->purges, &record->namespace_id, &record->origin);
    struct chunk *chunk = space && !is_purged && is_usable(scan, record, space)
                              ? index_add(&store->index, &record->key)
                              : NULL;
    if (chunk && !chunk->space) {
        index_attach(&store->index, chunk, space, &record->parent, record->token_count);
        residency_adopt(store, chunk, record->origin);
        chunk->anchor = record->anchor;
    }
    if (!chunk || chunk->space != space) {
        scan->unusable_count += !is_purged;
        changes_delete_run(&scan->drive->changes, first_page);
        return KVF_OK;
    }
    add_shards(scan, chunk, record);
    chunk->usage = usage_at(chunk->usage, MAX((uint64_t)chunk->usage.time,
                                              MIN(record->last_use, LATEST_RECOVERED_USE)));
    store->reuse.now = MAX(store->reuse.now, (uint64_t)chunk->usage.time);
    return KVF_OK;
}

static kvf_status open_files(struct store *store, struct drive *drive, uint64_t budget_bytes)
{
    TRY(directory_prepare(&drive->directory, budget_bytes));
    TRY(extents_open(&drive->extents, page_count_of(drive), page_count_of(drive)));
    TRY(recovery_open(&drive->records, &drive->directory));
    struct scan scan = {.store = store, .drive = drive};
    struct record_visitor visitor = {&scan, .purge = take_purge, .space = take_space};
    return records_visit(&drive->records, &visitor);
}

static kvf_status read_runs(struct store *store, struct drive *drive)
{
    struct scan scan = {.store = store, .drive = drive};
    struct record_visitor visitor = {&scan, .run = take_run};
    index_expect(&store->index, store->index.chunks.count + records_run_count(&drive->records));
    TRY(records_visit(&drive->records, &visitor));
    free_up_to(&scan, page_count_of(drive));
    if (scan.unusable_count > 0) {
        LOG_WARNING("dropped %" PRIu64 " records of %s that were damaged or lay beyond --disk-size",
                    scan.unusable_count, drive->directory.path.text);
    }
    return KVF_OK;
}

// The policy takes them in order of use. Counting into spans of time is near enough, and quick.
static kvf_status rank_chunks(struct store *store)
{
    uint32_t end_id = store->index.chunks.next_unused;
    uint64_t span = store->reuse.now / MAX(end_id, ORDER_SPANS) + 1;
    size_t span_count = store->reuse.now / span + 1;
    uint32_t *firsts = calloc(span_count + end_id, sizeof *firsts);
    TRY(firsts ? KVF_OK : FAIL_NO_MEMORY());
    uint32_t *nexts = firsts + span_count;
    for (uint32_t id = end_id - 1; id > 0; id--) {
        const struct chunk *chunk = index_chunk(&store->index, id);
        if (chunk->space) {
            nexts[id] = firsts[chunk->usage.time / span];
            firsts[chunk->usage.time / span] = id;
        }
    }
    for (size_t i = 0; i < span_count; i++) {
        for (uint32_t id = firsts[i]; id != 0; id = nexts[id]) {
            residency_refresh(store, index_chunk(&store->index, id));
        }
    }
    free(firsts);
    store->has_unused_spaces = true;
    return KVF_OK;
}

// A drive that was away during a purge learns of it from the others.
static void share_purges(struct store *store)
{
    const struct purge_rule *rules = store->purges.sorted.data;
    size_t count = BUFFER_COUNT(store->purges.sorted, struct purge_rule);
    for (size_t i = 0; i < count && store->disk.drive_count > 1; i++) {
        disk_record_purge(&store->disk, &rules[i]);
    }
}

static kvf_status start_threads(struct disk_tier *disk, const struct store_config *config,
                                int wakeup_fd)
{
    bool wants_io_uring = !config->no_io_uring && config->read_limit_bytes == 0;
    for (struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        int refusal = 0;
        drive->read_limit_bytes = config->read_limit_bytes / disk->drive_count;
        struct drive_io_params params = {drive->directory.data_fd, wakeup_fd, &drive->records,
                                         drive->read_limit_bytes, wants_io_uring};
        TRY(drive_io_open(&params, &drive->io, &refusal));
        disk_probe(drive);
        if (refusal != 0) {
            LOG_WARNING("io_uring was refused (%s): using threads for the disk instead",
                        error_text(refusal));
            wants_io_uring = false;
        }
        drive->uses_io_uring = wants_io_uring;
        if (!drive->directory.has_direct_io) {
            LOG_WARNING("%s has no O_DIRECT: going through the page cache instead",
                        drive->directory.path.text);
        }
    }
    return KVF_OK;
}

kvf_status disk_tier_open(struct store *store, const struct store_config *config, int wakeup_fd)
{
    struct disk_tier *disk = &store->disk;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        TRY(open_files(store, &disk->drives[i], config->disk_bytes / disk->drive_count));
    }
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        TRY(read_runs(store, &disk->drives[i]));
    }
    TRY(rank_chunks(store));
    disk->read_limit_bytes = config->read_limit_bytes;
    disk_limit_writes(disk, config->daily_write_bytes);
    share_purges(store);
    return start_threads(disk, config, wakeup_fd);
}

void disk_tier_close(struct disk_tier *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        struct drive *drive = &disk->drives[i];
        if (drive->io) {
            drive_io_close(drive->io);
        }
        records_close(&drive->records);
        directory_close(&drive->directory);
        extents_close(&drive->extents);
        buffer_free(&drive->changes);
        free(drive->probe);
    }
    free(disk->drives);
}
