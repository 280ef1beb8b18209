#include "tests/simulation/os/disks.h"

#include <fcntl.h>
#include <liburing.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/simulation/os/descriptors.h"
#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

enum {
    SECTOR_BYTES = 512,
    REMEMBERED_OFFSETS = 16,
};

struct unsynced {
    TAILQ_ENTRY(unsynced) link;
    uint64_t number;
    off_t offset;
    size_t size;
    char bytes[]; // the new ones, and then the old
};

struct file {
    LIST_ENTRY(file) link;
    uint32_t machine;
    ino_t inode;
    int fd;       // our own, which also keeps the inode from being used again
    bool is_data; // and so can be damaged; the index's damage is for the fuzzers
    uint64_t write_count;
    off_t offsets[REMEMBERED_OFFSETS];
    TAILQ_HEAD(unsynced_list, unsynced) unsynced; // oldest first
};

REAL(int, openat, int directory_fd, const char *path, int flags, ...);
REAL(ssize_t, pread, int fd, void *bytes, size_t size, off_t offset);
REAL(ssize_t, pwrite, int fd, const void *bytes, size_t size, off_t offset);

static LIST_HEAD(, file) files;

static void take_time(uint64_t most_ns)
{
    most_ns = fault_strikes(FAULT_DISK_STALL) ? 8 * NS_PER_SECOND : most_ns;
    thread_sleep(draw_scaled(most_ns / 256, most_ns));
}

static void put(const struct file *file, const char *bytes, size_t size, off_t offset)
{
    ASSERT(real_pwrite(file->fd, bytes, size, offset) == (ssize_t)size);
}

static void put_unsynced(struct file *file, const void *bytes, size_t size, off_t offset)
{
    struct unsynced *write = own_memory(sizeof *write + 2 * size);
    *write = (struct unsynced){.number = file->write_count, .offset = offset, .size = size};
    file->offsets[file->write_count++ % REMEMBERED_OFFSETS] = offset;
    ASSERT(real_pread(file->fd, write->bytes + size, size, offset) >= 0);
    put(file, memcpy(write->bytes, bytes, size), size, offset);
    TAILQ_INSERT_TAIL(&file->unsynced, write, link);
}

static void settle(struct file *file, uint64_t write_count)
{
    for (struct unsynced *write = TAILQ_FIRST(&file->unsynced), *next;
         write && write->number < write_count; write = next) {
        next = TAILQ_NEXT(write, link);
        TAILQ_REMOVE(&file->unsynced, write, link);
        real_free(write);
    }
}

static void redo_by_chance(const struct file *file, const struct unsynced *write)
{
    static const char *const fates[] = {"unsynced writes kept", "unsynced writes dropped",
                                        "unsynced writes torn"};
    uint64_t fate = draw_below(COUNT_OF(fates));
    tally(fates[fate], 1);
    for (size_t at = 0, size = 0; at < write->size; at += size) {
        size = MIN(SECTOR_BYTES - (write->offset + at) % SECTOR_BYTES, write->size - at);
        if (fate == 0 || (fate == 2 && one_in(2))) {
            put(file, write->bytes + at, size, write->offset + (off_t)at);
        }
    }
}

void disks_lose_power(uint32_t machine)
{
    struct file *file;
    struct unsynced *write;
    LIST_FOREACH(file, &files, link) {
        if (file->machine != machine) {
            continue;
        }
        TAILQ_FOREACH_REVERSE(write, &file->unsynced, unsynced_list, link) {
            put(file, write->bytes + write->size, write->size, write->offset);
        }
        TAILQ_FOREACH(write, &file->unsynced, link) {
            redo_by_chance(file, write);
        }
        settle(file, file->write_count);
    }
}

// ---- Reading, writing and syncing ----

// An open file. LMDB writes the page that commits a transaction through one with O_DSYNC.
struct opening {
    struct file *file;
    bool syncs_writes;
};

static size_t perhaps_cut(const struct file *file, size_t size)
{
    bool is_cut = file->is_data && size > SECTOR_BYTES && fault_strikes(FAULT_SHORT_TRANSFER);
    return is_cut ? draw_between(1, size / SECTOR_BYTES) * SECTOR_BYTES : size;
}

REPLACE(ssize_t, pread, int fd, void *bytes, size_t size, off_t offset)
{
    const struct opening *opening = descriptor_of(fd)->object;
    bool fails = fault_strikes(FAULT_READ);
    take_time(4 * NS_PER_MS);
    return fails ? fail_with(EIO) : real_pread(fd, bytes, perhaps_cut(opening->file, size), offset);
}

REPLACE(ssize_t, pwrite, int fd, const void *bytes, size_t size, off_t offset)
{
    const struct opening *opening = descriptor_of(fd)->object;
    struct file *file = opening->file;
    bool fails = fault_strikes(FAULT_WRITE);
    take_time(4 * NS_PER_MS);
    size = fails ? round_down(draw_below(size), SECTOR_BYTES) : perhaps_cut(file, size);
    trace_value(size ^ (uint64_t)offset << 24);
    if (file->is_data && fault_strikes(FAULT_MISDIRECTED_WRITE)) {
        offset = file->offsets[draw_below(REMEMBERED_OFFSETS)]; // where it can pass for a shard
    }
    if (opening->syncs_writes) {
        put(file, bytes, size, offset);
    } else if (!file->is_data || !fault_strikes(FAULT_LOST_WRITE)) {
        put_unsynced(file, bytes, size, offset);
    }
    return fails ? fail_with(one_in(2) ? EIO : ENOSPC) : (ssize_t)size;
}

static ssize_t write_file(int fd, const struct iovec *parts, int count)
{
    ssize_t total = 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        ssize_t size = fake_pwrite(fd, part->iov_base, part->iov_len, lseek(fd, 0, SEEK_CUR));
        if (size < 0) {
            return size;
        }
        lseek(fd, size, SEEK_CUR);
        total += size;
    }
    return total;
}

// It vouches only for the writes that had ended when it began.
REPLACE(int, fdatasync, int fd)
{
    const struct opening *opening = descriptor_of(fd)->object;
    uint64_t write_count = opening ? opening->file->write_count : 0;
    bool fails = fault_strikes(FAULT_SYNC);
    take_time(30 * NS_PER_MS);
    if (opening && !fails) {
        settle(opening->file, write_count);
    }
    return fails ? fail_with(EIO) : 0;
}

REPLACE(int, fsync, int fd)
{
    return fake_fdatasync(fd);
}

// ---- Opening ----

static struct file *find_file(int directory_fd, const char *path, ino_t inode)
{
    struct file *file = LIST_FIRST(&files);
    while (file && file->inode != inode) {
        file = LIST_NEXT(file, link);
    }
    if (!file) {
        file = own_memory(sizeof *file);
        *file = (struct file){.machine = this_process()->machine,
                              .inode = inode,
                              .fd = real_openat(directory_fd, path, O_RDWR),
                              .is_data = strcmp(basename(path), "data") == 0};
        TAILQ_INIT(&file->unsynced);
        LIST_INSERT_HEAD(&files, file, link);
    }
    return file;
}

static int adopt(int fd, int directory_fd, const char *path, int flags)
{
    struct stat status;
    if (descriptor_adopt(fd) >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) {
        struct opening *opening = own_memory(sizeof *opening);
        *opening = (struct opening){find_file(directory_fd, path, status.st_ino), flags & O_DSYNC};
        descriptor_of(fd)->object = opening;
        descriptor_of(fd)->write = write_file;
        descriptor_of(fd)->close = real_free;
    }
    return fd;
}

// The world lies in the working directory. Nothing else, such as /sys, may sway it.
REPLACE(int, openat, int directory_fd, const char *path, int flags, ...)
{
    if (path[0] == '/' || fault_strikes(FAULT_NO_RESOURCE)) {
        return fail_with(path[0] == '/' ? ENOENT : EMFILE);
    }
    return adopt(real_openat(directory_fd, path, flags & ~O_DSYNC, 0600), directory_fd, path,
                 flags);
}

REPLACE(int, open, const char *path, int flags, ...)
{
    return fake_openat(AT_FDCWD, path, flags);
}

REPLACE(int, mkostemp, char *path, int flags)
{
    return adopt(real_mkostemp(path, flags), AT_FDCWD, path, flags);
}

REPLACE(int, memfd_create, const char *name, unsigned flags)
{
    return flags & MFD_HUGETLB || fault_strikes(FAULT_NO_RESOURCE)
               ? fail_with(ENOMEM)
               : descriptor_adopt(real_memfd_create(name, flags));
}

// Flags, seals and O_DIRECT are taken, and have no effect.
REPLACE(int, fcntl, int fd, int command, ...)
{
    return 0;
}

REPLACE(int, fallocate, int fd, int mode, off_t offset, off_t size)
{
    return fault_strikes(FAULT_WRITE) ? fail_with(ENOSPC) : 0;
}

REPLACE(int, io_uring_queue_init, unsigned entries, struct io_uring *ring, unsigned flags)
{
    return -ENOSYS;
}
