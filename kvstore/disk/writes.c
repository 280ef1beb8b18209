// Writes chunks behind, in the order in which they came, and records them once they are written.
#include "base/clock.h"
#include "kvstore/core/residency.h"

// A chunk that is not whole waits this long for its other ranks, to be written as one run.
#define GATHER_NS (100 * NS_PER_MS)
#define MEMORY_PAUSE_NS (100 * NS_PER_MS)
#define MAX_WRITING_BYTES (64 * MIB)

enum {
    MAX_DRIVE_JOBS = 128,
    WRITING_POOL_DIVISOR = 8, // writes pin RAM, so a slow disk may have only this share of it
    // What records take in the index, with LMDB's half-empty pages and its copies of them.
    INDEX_GROWTH = 3,
    RECORD_OVERHEAD_BYTES = 24,
    INDEX_SPARE_BYTES = 256 << 10,
};

static bool needs_writing(const struct shard *shard)
{
    return (shard->flags & (SHARD_IN_RAM | SHARD_HAS_DISK | SHARD_DEAD)) == SHARD_IN_RAM;
}

static uint64_t unwritten_pages(const struct store *store, const struct chunk *chunk)
{
    uint64_t pages = 0;
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        pages += needs_writing(shard) ? shard->page_count : 0;
    }
    return pages;
}

void disk_enqueue(struct store *store, struct chunk *chunk, bool must_reach_disk)
{
    struct disk_tier *disk = &store->disk;
    if (chunk->is_copy || !disk_has_live_drive(disk) || unwritten_pages(store, chunk) == 0) {
        return;
    }
    chunk->awaits_disk |= must_reach_disk;
    if (chunk->queued_ns == 0) {
        chunk->queued_ns = clock_now_ns();
        TAILQ_INSERT_TAIL(&disk->queue, chunk, write_link);
        disk->queued_count++;
    }
}

bool disk_requeue(struct store *store, struct chunk *chunk)
{
    struct disk_tier *disk = &store->disk;
    if (!disk_has_live_drive(disk) || unwritten_pages(store, chunk) == 0) {
        return false;
    }
    if (chunk->queued_ns == 0) {
        // Barriers rely on the queue being in the order of these times.
        const struct chunk *oldest = TAILQ_FIRST(&disk->queue);
        chunk->queued_ns = oldest ? oldest->queued_ns : clock_now_ns();
        TAILQ_INSERT_HEAD(&disk->queue, chunk, write_link);
        disk->queued_count++;
    }
    return true;
}

void disk_dequeue(struct disk_tier *disk, struct chunk *chunk)
{
    if (chunk->queued_ns != 0) {
        TAILQ_REMOVE(&disk->queue, chunk, write_link);
        disk->queued_count--;
    }
    chunk->queued_ns = 0;
    chunk->awaits_disk = false;
}

static bool has_room(const struct drive *drive, uint64_t page_count)
{
    uint64_t record_bytes = offsetof(struct run_record, shards) + RECORD_OVERHEAD_BYTES;
    uint64_t index_bytes =
        drive->record_count * record_bytes + drive->shard_count * sizeof(struct recorded_shard);
    return !drive->failed && drive->extents.free_pages >= page_count &&
           INDEX_GROWTH * index_bytes + INDEX_SPARE_BYTES < drive->directory.index_bytes;
}

// A chunk stays on one drive, so that a drive that fails takes few chunks with it.
static struct drive *home_drive(struct store *store, const struct chunk *chunk)
{
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if ((shard->flags & SHARD_HAS_DISK) && !store->disk.drives[shard->drive].failed) {
            return &store->disk.drives[shard->drive];
        }
    }
    return NULL;
}

static struct drive *drive_with_room(struct store *store, const struct chunk *chunk, uint64_t pages)
{
    struct disk_tier *disk = &store->disk;
    struct drive *home = home_drive(store, chunk);
    if (home) {
        return has_room(home, pages) ? home : NULL;
    }
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        struct drive *drive = &disk->drives[disk->next_drive];
        disk->next_drive = (disk->next_drive + 1) % disk->drive_count;
        if (has_room(drive, pages)) {
            return drive;
        }
    }
    return NULL;
}

static bool is_full(const struct store *store, const struct chunk *chunk)
{
    uint64_t pages = unwritten_pages(store, chunk);
    bool has_any = false;
    for (uint32_t i = 0; i < store->disk.drive_count; i++) {
        has_any |= has_room(&store->disk.drives[i], pages);
    }
    return !has_any;
}

static bool take_room(struct store *store, struct drive *drive, struct chunk *chunk,
                      struct shard *shard)
{
    while (!extents_take(&drive->extents, shard->page_count, 0, &shard->first_page[TIER_DISK])) {
        if (!residency_evict(store, TIER_DISK)) {
            return false;
        }
    }
    shard->drive = (uint8_t)(drive - store->disk.drives);
    shard->flags |= SHARD_WRITING;
    residency_count(store, chunk, shard, TIER_DISK);
    store->disk.allowance_bytes -= (double)shard_size_bytes(shard);
    drive->shard_count++;
    return true;
}

// False for lack of memory.
static bool submit_run(struct store *store, struct chunk *chunk, struct shard **run,
                       uint32_t length)
{
    if (length > 0 && !disk_submit(store, JOB_WRITE, chunk, run, length)) {
        for (uint32_t i = 0; i < length; i++) {
            residency_free(store, chunk, run[i], TIER_DISK);
        }
        return false;
    }
    return true;
}

static kvf_status write_to(struct store *store, struct drive *drive, struct chunk *chunk)
{
    struct shard *run[MAX_RECORD_SHARDS];
    uint32_t length = 0;
    bool fits = true;
    bool has_memory = true;
    FOR_EACH_SHARD(shard, &store->index, chunk) {
        if (!needs_writing(shard)) {
            continue;
        }
        fits = take_room(store, drive, chunk, shard);
        if (!fits) {
            break;
        }
        if (length == COUNT_OF(run) ||
            (length > 0 && !disk_shard_follows(run[length - 1], shard))) {
            has_memory &= submit_run(store, chunk, run, length);
            length = 0;
        }
        run[length++] = shard;
    }
    has_memory &= submit_run(store, chunk, run, length);
    return !has_memory ? KVF_NO_MEMORY : fits ? KVF_OK : KVF_BUSY;
}

// KVF_BUSY if the disk has no place for it.
static kvf_status write_chunk(struct store *store, struct chunk *chunk, const struct chunk *parent)
{
    uint64_t pages = unwritten_pages(store, chunk);
    if (pages == 0) {
        return KVF_OK;
    }
    // After a restart it would be of no use without the parent, for which the disk had no room.
    // A copy is different: another node keeps it.
    bool parent_was_left_out = parent->covered != 0 && !parent->is_copy &&
                               !parent->in_tier[TIER_DISK] && parent->queued_ns == 0;
    if ((parent_was_left_out && chunk->space->full_groups != 0) ||
        !disk_has_live_drive(&store->disk) ||
        pages * PAGE_BYTES > store->disk.drives[0].directory.data_bytes) {
        return KVF_BUSY;
    }
    struct drive *drive = NULL;
    while (!(drive = drive_with_room(store, chunk, pages))) {
        if (!residency_evict(store, TIER_DISK)) {
            return KVF_BUSY;
        }
    }
    return write_to(store, drive, chunk);
}

static uint64_t writing_bytes(const struct disk_tier *disk)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        bytes += disk->drives[i].failed ? 0 : disk->drives[i].writing_bytes;
    }
    return bytes;
}

static bool can_take_more(const struct store *store)
{
    const struct disk_tier *disk = &store->disk;
    bool has_idle_drive = false;
    for (const struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count;
         drive++) {
        has_idle_drive |= !drive->failed && drive->job_count < MAX_DRIVE_JOBS &&
                          drive->writing_bytes < MAX_WRITING_BYTES;
    }
    uint64_t bytes = writing_bytes(disk);
    return bytes == 0 || (has_idle_drive && bytes < store->pool.size_bytes / WRITING_POOL_DIVISOR);
}

static bool is_gathering(const struct store *store, const struct chunk *chunk, uint64_t now_ns)
{
    uint16_t full_groups = chunk->space->full_groups;
    return (chunk->covered & full_groups) != full_groups && now_ns < chunk->queued_ns + GATHER_NS &&
           LIST_EMPTY(&store->disk.barriers) &&
           TAILQ_EMPTY(&store->tickets.in_state[TICKET_WAITING]);
}

void disk_start_writes(struct store *store, uint64_t now_ns)
{
    struct disk_tier *disk = &store->disk;
    disk->write_due_ns = NO_DEADLINE;
    for (struct chunk *chunk; (chunk = TAILQ_FIRST(&disk->queue)) && can_take_more(store);) {
        if (is_gathering(store, chunk, now_ns)) {
            disk->write_due_ns = chunk->queued_ns + GATHER_NS;
            return;
        }
        // Pinned, neither of them can be evicted to make room for the chunk.
        struct chunk *parent = index_chunk(&store->index, chunk->parent);
        ASSERT(parent != NULL);
        residency_pin(store, chunk);
        residency_pin(store, parent);
        chunk->was_declined = !disk_admits(store, chunk, is_full(store, chunk), now_ns);
        store->counters.declined_chunks += chunk->was_declined;
        kvf_status status = chunk->was_declined ? KVF_OK : write_chunk(store, chunk, parent);
        // Chunks that are being written will be candidates for eviction when they are done.
        bool tries_again = status == KVF_BUSY && writing_bytes(disk) > 0;
        // A flush takes what has left the queue for written.
        if (status == KVF_NO_MEMORY) {
            tries_again = true;
            disk->write_due_ns = now_ns + MEMORY_PAUSE_NS;
        }
        if (!tries_again) {
            store->counters.unwritten_chunks += status != KVF_OK;
            disk_dequeue(disk, chunk);
        }
        residency_unpin(store, chunk);
        residency_unpin(store, parent);
        if (tries_again) {
            return;
        }
    }
}

static void record_run(struct store *store, struct drive *drive, const struct job *job)
{
    const struct chunk *chunk = job->chunk;
    struct space *space = chunk->space;
    uint32_t drive_bit = 1U << (drive - store->disk.drives);
    if (!(space->recorded_drives & drive_bit)) {
        changes_put_space(&drive->changes, &space->shape, space->description);
        space->recorded_drives |= drive_bit;
    }
    struct run_record record = {
        .key = chunk->key,
        .parent = index_chunk(&store->index, chunk->parent)->key,
        .namespace_id = space->shape.id,
        .origin = chunk->origin,
        .generation = store->purges.generation,
        .last_use = chunk->usage.time,
        .first_page = (uint32_t)(job->file_offset / PAGE_BYTES),
        .anchor = chunk->anchor,
        .token_count = chunk->token_count,
        .shard_count = (uint16_t)job->segment_count,
    };
    for (uint32_t i = 0; i < job->segment_count; i++) {
        struct shard *shard = job->segments[i].shard;
        shard->flags ^= SHARD_WRITING | SHARD_ON_DISK;
        record.shards[i] = (struct recorded_shard){shard->page_count, shard->group, shard->head,
                                                   shard->first_layer, shard->layer_count};
    }
    changes_put_run(&drive->changes, &record);
    job->segments[0].shard->flags |= SHARD_RECORDED;
    drive->record_count++;
}

void disk_finish_write(struct store *store, struct drive *drive, const struct job *job)
{
    // Published shards of a chunk die together.
    if (job->error == 0 && !(job->segments[0].shard->flags & SHARD_DEAD)) {
        record_run(store, drive, job);
        return;
    }
    for (uint32_t i = 0; i < job->segment_count; i++) {
        residency_free(store, job->chunk, job->segments[i].shard, TIER_DISK);
    }
    disk_requeue(store, job->chunk); // a drive that keeps failing is given up, which ends this
}
