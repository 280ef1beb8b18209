#include "kvstore/disk/io.h"

#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"

enum {
    REQUEST_BYTES = 1 << 20,
    MAX_REQUESTS = 32,
    MAX_WRITE_REQUESTS = 8,
    WRITE_REQUESTS_BESIDE_READS = 1, // writes yield to reads, but never starve
    PLAIN_THREADS = 8,               // without io_uring
};

// A piece of a job, contiguous in memory too.
struct request {
    struct job *job;
    uint8_t *memory;
    uint64_t file_offset;
    uint32_t size_bytes;
};

TAILQ_HEAD(job_queue, job);

struct drive_io {
    int data_fd;
    int store_wakeup_fd;
    struct records *records;
    uint64_t read_limit_bytes;
    struct io_uring ring;
    int ring_wakeup_fd; // -1 without io_uring
    pthread_t threads[PLAIN_THREADS + 1];
    uint32_t thread_count;

    pthread_mutex_t lock; // guards all below, and the jobs' progress
    pthread_cond_t has_requests;
    pthread_cond_t has_commits;
    pthread_cond_t was_cancelled;
    uint64_t reads_due_ns; // when the limit allows those that have begun
    struct job_queue queued[JOB_KINDS];
    struct job_queue done;
    uint32_t in_flight[JOB_KINDS];
    bool cancelled;
};

// ---- Cutting jobs into requests; the caller holds the lock ----

static void finish_job(struct drive_io *io, struct job *job)
{
    if (TAILQ_EMPTY(&io->done)) {
        wakeup_send(io->store_wakeup_fd);
    }
    TAILQ_INSERT_TAIL(&io->done, job, queue_link);
}

static struct job *choose_job(const struct drive_io *io)
{
    struct job *read = TAILQ_FIRST(&io->queued[JOB_READ]);
    struct job *write = TAILQ_FIRST(&io->queued[JOB_WRITE]);
    bool is_reading = read || io->in_flight[JOB_READ] > 0;
    uint32_t most_writes = is_reading ? WRITE_REQUESTS_BESIDE_READS : MAX_WRITE_REQUESTS;
    return write && io->in_flight[JOB_WRITE] < most_writes ? write : read;
}

static bool next_request(struct drive_io *io, struct request *request)
{
    struct job *job = choose_job(io);
    if (!job) {
        return false;
    }
    uint8_t *memory = job->segments[job->next_segment].memory + job->next_segment_offset;
    uint32_t size = 0;
    while (size < REQUEST_BYTES && job->next_segment < job->segment_count &&
           job->segments[job->next_segment].memory + job->next_segment_offset == memory + size) {
        uint32_t left = job->segments[job->next_segment].size_bytes - job->next_segment_offset;
        // A shard's last few pages join the request before them.
        uint32_t taken = size + left < REQUEST_BYTES * 3 / 2 ? left : REQUEST_BYTES - size;
        size += taken;
        job->next_segment += taken == left;
        job->next_segment_offset = taken == left ? 0 : job->next_segment_offset + taken;
    }
    *request = (struct request){job, memory, job->file_offset + job->issued_bytes, size};
    job->issued_bytes += size;
    job->requests_in_flight++;
    io->in_flight[job->kind]++;
    if (job->next_segment == job->segment_count) {
        TAILQ_REMOVE(&io->queued[job->kind], job, queue_link);
    }
    return true;
}

// Takes a count of bytes or a negative errno. Returns false if the rest must be asked for again.
static bool finish_request(struct drive_io *io, struct request *request, int64_t result)
{
    if (result == -EINTR) {
        return false;
    }
    if (result > 0 && result < request->size_bytes) {
        request->memory += result;
        request->file_offset += (uint64_t)result;
        request->size_bytes -= (uint32_t)result;
        return false;
    }
    struct job *job = request->job;
    if (result <= 0 && job->error == 0) {
        job->error = result < 0 ? (int)-result : ENODATA; // the file has been cut short
    }
    io->in_flight[job->kind]--;
    if (--job->requests_in_flight == 0 && job->next_segment == job->segment_count) {
        finish_job(io, job);
    }
    return true;
}

// ---- The threads ----

static void queue_in_ring(struct drive_io *io, struct request *request)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&io->ring);
    ASSERT(entry != NULL);
    if (!request) {
        io_uring_prep_poll_add(entry, io->ring_wakeup_fd, POLLIN);
    } else {
        int operation = request->job->kind == JOB_READ ? IORING_OP_READ : IORING_OP_WRITE;
        io_uring_prep_rw(operation, entry, io->data_fd, request->memory, request->size_bytes,
                         request->file_offset);
    }
    io_uring_sqe_set_data(entry, request);
}

static void reap_ring(struct drive_io *io)
{
    for (struct io_uring_cqe *event; io_uring_peek_cqe(&io->ring, &event) == 0;) {
        struct request *request = io_uring_cqe_get_data(event);
        int result = event->res;
        io_uring_cqe_seen(&io->ring, event);
        if (!request) {
            wakeup_clear(io->ring_wakeup_fd);
            queue_in_ring(io, NULL);
        } else if (finish_request(io, request, result)) {
            request->job = NULL;
        } else {
            queue_in_ring(io, request);
        }
    }
}

static void *run_ring(void *argument)
{
    struct drive_io *io = argument;
    struct request requests[MAX_REQUESTS] = {0};
    queue_in_ring(io, NULL);
    pthread_mutex_lock(&io->lock);
    while (!io->cancelled || io->in_flight[JOB_READ] + io->in_flight[JOB_WRITE] > 0) {
        for (struct request *request = requests; request < requests + MAX_REQUESTS; request++) {
            if (!request->job && next_request(io, request)) {
                queue_in_ring(io, request);
            }
        }
        pthread_mutex_unlock(&io->lock);
        int result = io_uring_submit_and_wait(&io->ring, 1);
        if (result < 0 && result != -EINTR) {
            poll(NULL, 0, 1); // the kernel is short of memory; the entries stay queued
        }
        pthread_mutex_lock(&io->lock);
        reap_ring(io);
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

static int64_t transfer(int fd, const struct request *request)
{
    off_t offset = (off_t)request->file_offset;
    ssize_t result = request->job->kind == JOB_READ
                         ? pread(fd, request->memory, request->size_bytes, offset)
                         : pwrite(fd, request->memory, request->size_bytes, offset);
    return result < 0 ? -errno : result;
}

static void keep_to_limit(struct drive_io *io, const struct request *request)
{
    if (io->read_limit_bytes == 0 || request->job->kind != JOB_READ) {
        return;
    }
    uint64_t now_ns = clock_now_ns();
    uint64_t due_ns =
        MAX(io->reads_due_ns, now_ns) + request->size_bytes * NS_PER_SECOND / io->read_limit_bytes;
    io->reads_due_ns = due_ns;
    while (!io->cancelled && condition_wait_until(&io->was_cancelled, &io->lock, due_ns)) {
    }
}

static void *run_plain(void *argument)
{
    struct drive_io *io = argument;
    pthread_mutex_lock(&io->lock);
    while (!io->cancelled) {
        struct request request;
        if (!next_request(io, &request)) {
            pthread_cond_wait(&io->has_requests, &io->lock);
            continue;
        }
        pthread_cond_signal(&io->has_requests); // there may be more than this thread can take
        keep_to_limit(io, &request);
        int64_t result = 0;
        do {
            pthread_mutex_unlock(&io->lock);
            result = transfer(io->data_fd, &request);
            pthread_mutex_lock(&io->lock);
        } while (!finish_request(io, &request, result));
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

static void *run_commits(void *argument)
{
    struct drive_io *io = argument;
    pthread_mutex_lock(&io->lock);
    while (!io->cancelled) {
        struct job *job = TAILQ_FIRST(&io->queued[JOB_COMMIT]);
        if (!job) {
            pthread_cond_wait(&io->has_commits, &io->lock);
            continue;
        }
        TAILQ_REMOVE(&io->queued[JOB_COMMIT], job, queue_link);
        pthread_mutex_unlock(&io->lock);
        job->error =
            fdatasync(io->data_fd) != 0 ? errno : records_commit(io->records, &job->changes);
        pthread_mutex_lock(&io->lock);
        finish_job(io, job);
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

// ---- The store's side ----

static int open_ring(struct drive_io *io)
{
    int error = -io_uring_queue_init(2 * MAX_REQUESTS, &io->ring, 0);
    if (error != 0) {
        return error;
    }
    // Plain reads and writes came with Linux 5.6, as did this feature.
    bool is_recent = io->ring.features & IORING_FEAT_RW_CUR_POS;
    io->ring_wakeup_fd = is_recent ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (io->ring_wakeup_fd < 0) {
        error = is_recent ? errno : ENOSYS;
        io_uring_queue_exit(&io->ring);
    }
    return error;
}

static kvf_status start_threads(struct drive_io *io)
{
    bool has_ring = io->ring_wakeup_fd >= 0;
    TRY(thread_start(&io->threads[0], "kvf-commit", run_commits, io));
    for (io->thread_count = 1; io->thread_count <= (has_ring ? 1 : PLAIN_THREADS);
         io->thread_count++) {
        TRY(thread_start(&io->threads[io->thread_count], "kvf-disk",
                         has_ring ? run_ring : run_plain, io));
    }
    return KVF_OK;
}

kvf_status drive_io_open(const struct drive_io_params *params, struct drive_io **opened,
                         int *refusal)
{
    struct drive_io *io = malloc(sizeof *io);
    if (!io) {
        return FAIL_NO_MEMORY();
    }
    *io = (struct drive_io){
        .data_fd = params->data_fd,
        .store_wakeup_fd = params->wakeup_fd,
        .records = params->records,
        .read_limit_bytes = params->read_limit_bytes,
        .ring_wakeup_fd = -1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_requests = PTHREAD_COND_INITIALIZER,
        .has_commits = PTHREAD_COND_INITIALIZER,
        .was_cancelled = PTHREAD_COND_INITIALIZER,
    };
    TAILQ_INIT(&io->done);
    for (size_t kind = 0; kind < JOB_KINDS; kind++) {
        TAILQ_INIT(&io->queued[kind]);
    }
    *refusal = params->wants_io_uring ? open_ring(io) : 0;
    kvf_status status = start_threads(io);
    if (status != KVF_OK) {
        drive_io_close(io);
        return status;
    }
    *opened = io;
    return KVF_OK;
}

void drive_io_submit(struct drive_io *io, struct job *job)
{
    enum job_kind kind = job->kind;
    pthread_mutex_lock(&io->lock);
    // If jobs are queued already, the ring's thread comes back for them after a completion.
    bool was_empty = TAILQ_EMPTY(&io->queued[kind]);
    if (io->cancelled) {
        job->error = ECANCELED;
        finish_job(io, job);
    } else {
        TAILQ_INSERT_TAIL(&io->queued[kind], job, queue_link);
    }
    pthread_mutex_unlock(&io->lock);
    if (kind == JOB_COMMIT || io->ring_wakeup_fd < 0) {
        pthread_cond_signal(kind == JOB_COMMIT ? &io->has_commits : &io->has_requests);
    } else if (was_empty) {
        wakeup_send(io->ring_wakeup_fd);
    }
}

struct job *drive_io_take_done(struct drive_io *io)
{
    pthread_mutex_lock(&io->lock);
    struct job *job = TAILQ_FIRST(&io->done);
    if (job) {
        TAILQ_REMOVE(&io->done, job, queue_link);
    }
    pthread_mutex_unlock(&io->lock);
    return job;
}

void drive_io_cancel(struct drive_io *io)
{
    pthread_mutex_lock(&io->lock);
    io->cancelled = true;
    for (size_t kind = 0; kind < JOB_KINDS; kind++) {
        for (struct job *job; (job = TAILQ_FIRST(&io->queued[kind]));) {
            TAILQ_REMOVE(&io->queued[kind], job, queue_link);
            job->error = ECANCELED;
            job->next_segment = job->segment_count;
            if (job->requests_in_flight == 0) {
                finish_job(io, job);
            }
        }
    }
    pthread_mutex_unlock(&io->lock);
    pthread_cond_broadcast(&io->has_requests);
    pthread_cond_broadcast(&io->has_commits);
    pthread_cond_broadcast(&io->was_cancelled);
    if (io->ring_wakeup_fd >= 0) {
        wakeup_send(io->ring_wakeup_fd);
    }
}

void drive_io_close(struct drive_io *io)
{
    drive_io_cancel(io);
    for (uint32_t i = 0; i < io->thread_count; i++) {
        pthread_join(io->threads[i], NULL);
    }
    if (io->ring_wakeup_fd >= 0) {
        io_uring_queue_exit(&io->ring);
        close_fd(&io->ring_wakeup_fd);
    }
    for (struct job *job = TAILQ_FIRST(&io->done), *next; job; job = next) {
        next = TAILQ_NEXT(job, queue_link);
        job_free(job);
    }
    free(io);
}

void job_free(struct job *job)
{
    buffer_free(&job->changes);
    free(job);
}
