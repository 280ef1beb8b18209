// A drive's threads: all the I/O of a running store, so that a slow disk never holds the store up.
// A test can link another implementation of this header.
#ifndef KVFERRY_KVSTORE_DISK_IO_H
#define KVFERRY_KVSTORE_DISK_IO_H

#include <sys/queue.h>

#include "kvstore/disk/records.h"

enum job_kind {
    JOB_READ,
    JOB_WRITE,
    JOB_COMMIT, // makes the writes that have completed durable, and then the index's changes
    JOB_KINDS,
};

struct segment {
    uint8_t *memory;
    uint32_t size_bytes;
    struct shard *shard; // the store's business
};

// From drive_io_submit until drive_io_take_done returns it, a job belongs to the drive's threads.
struct job {
    enum job_kind kind;
    int error;             // 0, an errno, or one of LMDB's
    uint64_t file_offset;  // the segments lie end to end from here
    struct buffer changes; // of a commit

    // The store's business.
    TAILQ_ENTRY(job) write_link;
    struct chunk *chunk;
    uint64_t started_ns;

    // The threads' business.
    TAILQ_ENTRY(job) queue_link;
    uint32_t next_segment;
    uint32_t next_segment_offset;
    uint64_t issued_bytes;
    uint32_t requests_in_flight;

    uint32_t segment_count;
    struct segment segments[];
};

struct drive_io;

struct drive_io_params {
    int data_fd;
    int wakeup_fd; // an eventfd, signalled whenever a job is done
    struct records *records;
    uint64_t read_limit_bytes; // a second, or 0; only threads keep to it
    bool wants_io_uring;
};

// If it wants io_uring and is refused, it uses threads, and `*refusal` is the errno.
kvf_status drive_io_open(const struct drive_io_params *params, struct drive_io **io, int *refusal);
void drive_io_submit(struct drive_io *io, struct job *job);

// NULL if none is done.
struct job *drive_io_take_done(struct drive_io *io);

// Ends the jobs that are queued, and later ones, with ECANCELED.
void drive_io_cancel(struct drive_io *io);

// Cancels, waits for the requests in flight, and frees the jobs that were not taken.
void drive_io_close(struct drive_io *io);

void job_free(struct job *job);

#endif
