// Jobs going to and coming from the drives, and what becomes of a drive that fails.
#include "kvstore/disk/tier.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/private_fd.h"
#include "kvstore/core/residency.h"

#define COMMIT_DELAY_NS (250 * NS_PER_MS)
// The silence may be ours: in a process that was stopped, the drive's threads were stopped too.
#define STALL_GRACE_NS NS_PER_SECOND
#define PROBE_BYTES (8 * MIB)
#define LEAST_PROBED_BYTES (64 * MIB)
#define COMPLAINT_INTERVAL_NS (10 * NS_PER_SECOND)

enum {
    MAX_ERRORS_IN_A_ROW = 16
};

static uint64_t job_bytes(const struct job *job)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < job->segment_count; i++) {
        bytes += job->segments[i].size_bytes;
    }
    return bytes;
}

static void submit(struct drive *drive, struct job *job)
{
    job->started_ns = clock_now_ns();
    if (drive->job_count++ == 0) {
        drive->last_heard_ns = job->started_ns;
    }
    if (job->kind == JOB_READ && drive->read_limit_bytes > 0) {
        uint64_t wait_ns = divide_up(job_bytes(job), drive->read_limit_bytes) * NS_PER_SECOND;
        drive->limit_wait_ns = MAX(drive->limit_wait_ns, wait_ns);
    }
    rate_begin(&drive->rates[job->kind], job->started_ns);
    drive_io_submit(drive->io, job);
}

// The allocator takes the lowest hole, so the file's start has been written.
void disk_probe(struct drive *drive)
{
    if (drive->directory.data_bytes - drive->extents.free_pages * PAGE_BYTES < LEAST_PROBED_BYTES) {
        return;
    }
    struct job *job = calloc(1, sizeof *job + sizeof *job->segments);
    drive->probe = job ? aligned_alloc(PAGE_BYTES, PROBE_BYTES) : NULL;
    if (!drive->probe) {
        free(job);
        return;
    }
    memset(drive->probe, 0, PROBE_BYTES); // or its page faults would be timed too
    job->kind = JOB_READ;
    job->segments[job->segment_count++] = (struct segment){drive->probe, PROBE_BYTES, NULL};
    submit(drive, job);
}

uint64_t disk_read_rate(const struct disk_tier *disk)
{
    uint64_t total = 0;
    for (const struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count;
         drive++) {
        uint64_t rate = rate_bytes_per_second(&drive->rates[JOB_READ]);
        rate = rate > 0 ? rate : rate_bytes_per_second(&drive->rates[JOB_WRITE]);
        if (!drive->failed && rate == 0) {
            return 0;
        }
        total += drive->failed ? 0 : rate;
    }
    return disk->read_limit_bytes > 0 ? MIN(total, disk->read_limit_bytes) : total;
}

bool disk_shard_follows(const struct shard *previous, const struct shard *shard)
{
    return shard->drive == previous->drive &&
           shard->first_page[TIER_DISK] == previous->first_page[TIER_DISK] + previous->page_count;
}

bool disk_submit(struct store *store, enum job_kind kind, struct chunk *chunk,
                 struct shard *const *shards, uint32_t count)
{
    struct job *job = calloc(1, sizeof *job + count * sizeof *job->segments);
    if (!job) {
        return false;
    }
    job->kind = kind;
    job->chunk = chunk;
    job->file_offset = shard_offset(shards[0], TIER_DISK);
    job->segment_count = count;
    for (uint32_t i = 0; i < count; i++) {
        uint8_t *memory = store->pool.memory + shard_offset(shards[i], TIER_RAM);
        job->segments[i] = (struct segment){memory, shards[i]->page_count * PAGE_BYTES, shards[i]};
    }
    struct drive *drive = &store->disk.drives[shards[0]->drive];
    if (kind == JOB_WRITE) {
        drive->writing_bytes += job_bytes(job);
        TAILQ_INSERT_TAIL(&store->disk.writes, job, write_link);
    }
    residency_pin(store, chunk);
    submit(drive, job);
    return true;
}

static void drop_from_drive(struct store *store, struct chunk *chunk, const struct drive *drive)
{
    bool was_on_drive = false;
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if ((shard->flags & SHARD_ON_DISK) && &store->disk.drives[shard->drive] == drive) {
            shard->flags &= (uint8_t)~SHARD_RECORDED;
            residency_free(store, chunk, shard, TIER_DISK);
            was_on_drive = true;
        }
    }
    // A flush that is under way has counted it as written.
    store->disk.write_errors += was_on_drive && disk_requeue(store, chunk);
    residency_refresh(store, chunk);
}

static void fail_drive(struct store *store, struct drive *drive, const char *cause)
{
    if (drive->failed) {
        return;
    }
    LOG_ERROR("giving up the drive %s: %s. Chunks that only it had are now misses, and the store "
              "serves on. Mend it and restart the store",
              drive->directory.path.text, cause);
    drive->failed = true;
    // A flush waits for it no longer, and the commit of a silent drive may never end and say so.
    store->disk.write_errors +=
        drive->changes.size > 0 || drive->commits_started > drive->commits_done;
    drive_io_cancel(drive->io);
    for (uint32_t id = 1; id < store->index.chunks.next_unused; id++) {
        struct chunk *chunk = index_chunk(&store->index, id);
        if (chunk->space) {
            drop_from_drive(store, chunk, drive);
        }
    }
    store->tickets.reads_finished = true;
}

static void check_files(struct store *store, struct drive *drive)
{
    if (!drive->failed && !directory_is_intact(&drive->directory)) {
        fail_drive(store, drive, "its files were deleted");
    }
}

void disk_check_files(struct store *store)
{
    for (uint32_t i = 0; i < store->disk.drive_count; i++) {
        check_files(store, &store->disk.drives[i]);
    }
}

static void note_error(struct store *store, struct drive *drive, const struct job *job,
                       uint64_t now_ns)
{
    static const char *const verbs[JOB_KINDS] = {"read", "write", "commit"};
    store->disk.write_errors += job->kind != JOB_READ;
    if (drive->failed) {
        return;
    }
    store->counters.disk_errors++;
    if (store->disk.last_complaint_ns == 0 ||
        now_ns - store->disk.last_complaint_ns > COMPLAINT_INTERVAL_NS) {
        store->disk.last_complaint_ns = now_ns;
        LOG_WARNING("a %s failed on %s: %s", verbs[job->kind], drive->directory.path.text,
                    records_error_text(job->error));
    }
    // After a failed sync, nothing tells which writes were lost.
    if (job->kind == JOB_COMMIT || ++drive->errors_in_a_row >= MAX_ERRORS_IN_A_ROW) {
        fail_drive(store, drive, records_error_text(job->error));
    }
}

static void finish(struct store *store, struct drive *drive, struct job *job, uint64_t now_ns)
{
    static const enum timed_operation timed[JOB_KINDS] = {TIMED_DISK_READ, TIMED_DISK_WRITE,
                                                          TIMED_COMMIT};
    job->error = drive->failed ? ECANCELED : job->error;
    uint64_t bytes = job_bytes(job);
    rate_end(&drive->rates[job->kind], job->error == 0 ? bytes : 0, now_ns);
    if (job->kind == JOB_READ && !job->chunk) {
        free(drive->probe);
        drive->probe = NULL;
    } else if (job->kind == JOB_READ) {
        store->counters.read_bytes[TIER_DISK] += job->error == 0 ? bytes : 0;
        disk_finish_read(store, job);
    } else if (job->kind == JOB_WRITE) {
        store->counters.written_bytes[TIER_DISK] += job->error == 0 ? bytes : 0;
        drive->writing_bytes -= bytes;
        TAILQ_REMOVE(&store->disk.writes, job, write_link);
        disk_finish_write(store, drive, job);
    } else {
        drive->commits_done++;
    }
    if (job->error != 0) {
        note_error(store, drive, job, now_ns);
    } else if (job->kind != JOB_COMMIT) {
        drive->errors_in_a_row = 0;
    }
    histogram_add(&store->counters.durations[timed[job->kind]], now_ns - job->started_ns);
    drive->job_count--;
    drive->last_heard_ns = now_ns;
    drive->grace_ends_ns = 0;
    if (job->chunk) {
        residency_unpin(store, job->chunk);
    }
    job_free(job);
}

// Closing the files of a drive that was deleted gives their room back.
static void close_if_finished(struct drive *drive)
{
    if (drive->failed && drive->io && drive->job_count == 0) {
        drive_io_close(drive->io);
        drive->io = NULL;
        records_close(&drive->records);
        close_fd(&drive->directory.data_fd);
    }
}

static uint64_t stall_deadline_ns(const struct disk_tier *disk, const struct drive *drive)
{
    if (drive->job_count == 0) {
        return NO_DEADLINE;
    }
    uint64_t silence_ns = disk->stall_timeout_ns + drive->limit_wait_ns;
    return drive->grace_ends_ns != 0 ? drive->grace_ends_ns : drive->last_heard_ns + silence_ns;
}

static void check_stall(struct store *store, struct drive *drive, uint64_t now_ns)
{
    if (now_ns < stall_deadline_ns(&store->disk, drive)) {
        return;
    }
    if (drive->grace_ends_ns == 0) {
        drive->grace_ends_ns = clock_now_ns() + STALL_GRACE_NS;
    } else {
        fail_drive(store, drive, "it has stopped answering");
    }
}

void disk_collect(struct store *store, uint64_t now_ns)
{
    struct disk_tier *disk = &store->disk;
    for (struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        for (struct job *job; drive->job_count > 0 && (job = drive_io_take_done(drive->io));) {
            finish(store, drive, job, now_ns);
        }
        check_stall(store, drive, now_ns);
        if (drive->changes.size > 0 && drive->commit_due_ns == 0) {
            check_files(store, drive);
        }
        close_if_finished(drive);
    }
}

// Returns when to look again, if a commit is held back to gather more changes.
static uint64_t commit_if_due(const struct disk_tier *disk, struct drive *drive, uint64_t now_ns)
{
    if ((drive->changes.size == 0 && !drive->changes.failed) ||
        drive->commits_started > drive->commits_done) {
        return NO_DEADLINE;
    }
    if (drive->commit_due_ns == 0) {
        drive->commit_due_ns = now_ns + COMMIT_DELAY_NS;
    }
    if (now_ns < drive->commit_due_ns && LIST_EMPTY(&disk->barriers)) {
        return drive->commit_due_ns;
    }
    struct job *job = calloc(1, sizeof *job);
    if (!job) {
        return now_ns + COMMIT_DELAY_NS;
    }
    job->kind = JOB_COMMIT;
    job->changes = drive->changes;
    drive->changes = (struct buffer){0};
    drive->commit_due_ns = 0;
    drive->commits_started++;
    submit(drive, job);
    return NO_DEADLINE;
}

uint64_t disk_start_commits(struct store *store, uint64_t now_ns)
{
    struct disk_tier *disk = &store->disk;
    uint64_t next_ns = disk->write_due_ns;
    for (struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        if (drive->failed) {
            buffer_free(&drive->changes);
            continue;
        }
        uint64_t commit_ns = commit_if_due(disk, drive, now_ns);
        next_ns = MIN(next_ns, commit_ns);
        next_ns = MIN(next_ns, stall_deadline_ns(disk, drive));
    }
    return next_ns;
}

bool disk_has_live_drive(const struct disk_tier *disk)
{
    bool found = false;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        found |= !disk->drives[i].failed;
    }
    return found;
}

bool disk_is_busy(const struct disk_tier *disk)
{
    bool is_busy = disk->queued_count > 0;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        is_busy |= disk->drives[i].job_count > 0 && !disk->drives[i].failed;
    }
    return is_busy;
}

void disk_free_shard(struct disk_tier *disk, const struct shard *shard)
{
    ASSERT(!(shard->flags & SHARD_RECORDED));
    struct drive *drive = &disk->drives[shard->drive];
    extents_give(&drive->extents, shard->first_page[TIER_DISK], shard->page_count);
    drive->shard_count--;
}

void disk_unrecord(struct store *store, struct chunk *chunk)
{
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if (shard->flags & SHARD_RECORDED) {
            struct drive *drive = &store->disk.drives[shard->drive];
            changes_delete_run(&drive->changes, shard->first_page[TIER_DISK]);
            drive->record_count--;
            shard->flags &= (uint8_t)~SHARD_RECORDED;
        }
    }
}

void disk_record_purge(struct disk_tier *disk, const struct purge_rule *rule)
{
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        changes_put_purge(&disk->drives[i].changes, rule);
    }
}

void disk_forget_space(struct disk_tier *disk, const struct space *space)
{
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        if (space->recorded_drives >> i & 1) {
            changes_delete_space(&disk->drives[i].changes, &space->shape.id);
        }
    }
}
