// The disk tier, as the store's thread sees it: drives, the queue of chunks to write, and the
// changes on their way to each drive's index.
#ifndef KVFERRY_KVSTORE_DISK_TIER_H
#define KVFERRY_KVSTORE_DISK_TIER_H

#include "kvstore/config.h"
#include "kvstore/core/extents.h"
#include "kvstore/core/index.h"
#include "kvstore/core/rate.h"
#include "kvstore/core/tickets.h"
#include "kvstore/disk/io.h"

enum {
    MAX_DRIVES = MAX_LIST_ITEMS
};

struct drive {
    struct directory directory;
    struct records records;
    struct drive_io *io; // NULL once a failed drive has no job left
    struct extents extents;
    bool uses_io_uring;
    bool failed;
    uint32_t errors_in_a_row;
    uint32_t job_count;
    uint64_t last_heard_ns;    // when a job last ended, or one began while there was none
    uint64_t grace_ends_ns;    // 0 unless it has been silent for the stall timeout
    uint64_t read_limit_bytes; // its share, or 0
    uint64_t limit_wait_ns;    // the longest that this has held a read back, which is no stall
    uint64_t writing_bytes;
    uint64_t record_count;
    uint64_t shard_count;
    struct rate rates[JOB_KINDS];
    uint8_t *probe; // what a read with no chunk is filling

    struct buffer changes;  // not yet in a commit
    uint64_t commit_due_ns; // 0 until they have been seen
    uint64_t commits_started;
    uint64_t commits_done;
};

struct disk_tier {
    struct drive *drives;
    uint32_t drive_count;
    uint32_t next_drive; // chunks are dealt out in turn
    uint64_t stall_timeout_ns;
    uint64_t read_limit_bytes; // a second, or 0
    TAILQ_HEAD(, chunk) queue; // chunks with shards that only RAM has, oldest first
    uint64_t queued_count;
    uint64_t write_due_ns;       // when to try the first of them, which waits for ranks or memory
    TAILQ_HEAD(, job) writes;    // in flight, oldest first
    double allowed_bytes_per_ns; // 0 without a limit
    double allowance_bytes;
    uint64_t allowance_ns; // when that was reckoned
    uint64_t write_errors;
    uint64_t last_complaint_ns;
    LIST_HEAD(, barrier) barriers;
};

// ---- open.c ----

// Locks the directories and checks their versions, before anything is changed in any of them.
kvf_status disk_tier_claim(struct disk_tier *disk, const struct store_config *config);

// Sizes the files, reads the indexes into the store, and starts the drives' threads.
kvf_status disk_tier_open(struct store *store, const struct store_config *config, int wakeup_fd);
void disk_tier_close(struct disk_tier *disk);

// ---- writes.c ----

// Queues the chunk if it has shards that the disk lacks, and is no copy. Being queued changes a
// chunk's rank, so the callers of these three refresh or unpin it afterwards.
void disk_enqueue(struct store *store, struct chunk *chunk, bool must_reach_disk);

// For a chunk whose copy on a drive was lost. It goes first, since its descendants are of no use
// without it. False if there is nothing to write, or nowhere to write it.
bool disk_requeue(struct store *store, struct chunk *chunk);
void disk_dequeue(struct disk_tier *disk, struct chunk *chunk);
void disk_start_writes(struct store *store, uint64_t now_ns);
void disk_finish_write(struct store *store, struct drive *drive, const struct job *job);

// ---- admission.c ----

// 0 is no limit.
void disk_limit_writes(struct disk_tier *disk, uint64_t daily_bytes);

// Whether a chunk is worth the wear. `is_full` says that it would take another's room.
bool disk_admits(struct store *store, const struct chunk *chunk, bool is_full, uint64_t now_ns);

// ---- reads.c ----

// Starts reading shards that have been given RAM. Returns how many: fewer for lack of memory.
size_t disk_start_reads(struct store *store, const struct claim *claims, size_t count);
void disk_finish_read(struct store *store, const struct job *job);

// ---- tier.c ----

// A job for shards of a chunk that lie end to end on a drive. It pins the chunk. False for lack
// of memory.
bool disk_submit(struct store *store, enum job_kind kind, struct chunk *chunk,
                 struct shard *const *shards, uint32_t count);

// Reads a little of a drive that has much on it, so that its rate is known before the first load.
void disk_probe(struct drive *drive);

// In bytes a second, over all drives; or 0. Until a drive has been read, its writes stand in.
uint64_t disk_read_rate(const struct disk_tier *disk);

// Whether `shard` can share a job with `previous`.
bool disk_shard_follows(const struct shard *previous, const struct shard *shard);

// Takes in the jobs that are done, and gives up drives that have stalled.
void disk_collect(struct store *store, uint64_t now_ns);

// Returns when the disk tier next needs a look.
uint64_t disk_start_commits(struct store *store, uint64_t now_ns);

// Gives up the drives whose files have been deleted.
void disk_check_files(struct store *store);

bool disk_has_live_drive(const struct disk_tier *disk);

// Whether RAM will come free as writes end.
bool disk_is_busy(const struct disk_tier *disk);
void disk_free_shard(struct disk_tier *disk, const struct shard *shard);

// Changes to the indexes. A chunk's records must be deleted before its room is used again.
void disk_unrecord(struct store *store, struct chunk *chunk);
void disk_record_purge(struct disk_tier *disk, const struct purge_rule *rule);
void disk_forget_space(struct disk_tier *disk, const struct space *space);

// ---- barriers.c ----

// Answers a MESSAGE_FLUSH once all that is in RAM now is durable, or a MESSAGE_PURGE, with
// `result`, once the changes to the indexes are.
void barrier_start(struct store *store, struct session *session, struct frame request,
                   uint64_t result);
void barriers_advance(struct store *store);
void barriers_forget(struct store *store, const struct session *session);

#endif
