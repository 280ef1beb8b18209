// Flushes and purges wait here for the disk. Each waits only for what came before it, so it ends
// however busy the store stays.
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/core/store.h"

enum barrier_stage {
    AWAITS_QUEUE,
    AWAITS_WRITES,
    AWAITS_COMMITS
};

struct barrier {
    LIST_ENTRY(barrier) link;
    struct session *session;
    struct frame request;
    uint64_t result;
    uint64_t seen_write_errors; // by its session when it began: flushes that overlap must all tell
    enum barrier_stage stage;
    uint64_t stage_started_ns;
    uint64_t commits[MAX_DRIVES]; // how many each drive must have done
};

static void await_commits(const struct disk_tier *disk, struct barrier *barrier)
{
    barrier->stage = AWAITS_COMMITS;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        const struct drive *drive = &disk->drives[i];
        barrier->commits[i] =
            drive->commits_started + (drive->changes.size > 0 || drive->changes.failed);
    }
}

void barrier_start(struct store *store, struct session *session, struct frame request,
                   uint64_t result)
{
    struct barrier *barrier = malloc(sizeof *barrier);
    if (!barrier) {
        session_refuse(session, request.type, request.id, FAIL_NO_MEMORY());
        return;
    }
    *barrier = (struct barrier){.session = session,
                                .request = request,
                                .result = result,
                                .seen_write_errors = session->seen_write_errors,
                                .stage_started_ns = clock_now_ns()};
    if (request.type == MESSAGE_PURGE) {
        await_commits(&store->disk, barrier);
    }
    LIST_INSERT_HEAD(&store->disk.barriers, barrier, link);
}

static bool has_earlier_write(const struct disk_tier *disk, uint64_t time_ns)
{
    const struct job *job = TAILQ_FIRST(&disk->writes);
    while (job && disk->drives[job->segments[0].shard->drive].failed) {
        job = TAILQ_NEXT(job, write_link);
    }
    return job && job->started_ns <= time_ns;
}

static bool has_passed(const struct disk_tier *disk, struct barrier *barrier)
{
    const struct chunk *oldest = TAILQ_FIRST(&disk->queue);
    if (barrier->stage == AWAITS_QUEUE &&
        !(oldest && oldest->queued_ns <= barrier->stage_started_ns)) {
        barrier->stage = AWAITS_WRITES;
        barrier->stage_started_ns = clock_now_ns();
    }
    if (barrier->stage == AWAITS_WRITES && !has_earlier_write(disk, barrier->stage_started_ns)) {
        await_commits(disk, barrier);
    }
    bool passed = barrier->stage == AWAITS_COMMITS;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        passed &= disk->drives[i].failed || disk->drives[i].commits_done >= barrier->commits[i];
    }
    return passed;
}

// A failed drive lacks the rule, and would serve the chunks to a store started on it alone.
static kvf_status purge_outcome(const struct disk_tier *disk)
{
    kvf_status status = KVF_OK;
    for (const struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count;
         drive++) {
        if (drive->failed && status == KVF_OK) {
            status = FAIL(KVF_IO_ERROR,
                          "the chunks are gone from the running store, but they would return "
                          "with a drive that has failed: before it is used again, empty %s",
                          drive->directory.label);
        } else if (drive->failed) {
            set_last_error("%s and %s", kvf_last_error(), drive->directory.label);
        }
    }
    return status;
}

// Until such a write ends, if it ever does, its chunk cannot go to another drive.
static bool has_stranded_write(const struct disk_tier *disk)
{
    bool found = false;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        found |= disk->drives[i].failed && disk->drives[i].writing_bytes > 0;
    }
    return found;
}

static kvf_status outcome(const struct disk_tier *disk, const struct barrier *barrier)
{
    if (barrier->request.type == MESSAGE_PURGE) {
        return purge_outcome(disk);
    }
    bool has_live_drive = disk->drive_count == 0 || disk_has_live_drive(disk);
    bool lost_writes = disk->write_errors != barrier->seen_write_errors;
    barrier->session->seen_write_errors = disk->write_errors;
    if (lost_writes || has_stranded_write(disk) || !has_live_drive) {
        return FAIL(KVF_IO_ERROR, "some chunks did not reach the disk: see the store's log");
    }
    return KVF_OK;
}

void barriers_advance(struct store *store)
{
    for (struct barrier *barrier = LIST_FIRST(&store->disk.barriers), *next; barrier;
         barrier = next) {
        next = LIST_NEXT(barrier, link);
        if (!has_passed(&store->disk, barrier)) {
            continue;
        }
        struct frame request = barrier->request;
        kvf_status status = outcome(&store->disk, barrier);
        if (status == KVF_OK) {
            size_t result_bytes = request.type == MESSAGE_PURGE ? sizeof barrier->result : 0;
            session_reply(barrier->session, request.type, request.id, &barrier->result,
                          result_bytes);
        } else {
            session_refuse(barrier->session, request.type, request.id, status);
        }
        LIST_REMOVE(barrier, link);
        free(barrier);
    }
}

void barriers_forget(struct store *store, const struct session *session)
{
    for (struct barrier *barrier = LIST_FIRST(&store->disk.barriers), *next; barrier;
         barrier = next) {
        next = LIST_NEXT(barrier, link);
        if (barrier->session == session) {
            LIST_REMOVE(barrier, link);
            free(barrier);
        }
    }
}
