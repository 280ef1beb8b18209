#include "tests/support/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/files.h"

// The linker's names for a wrapped function.
// NOLINTBEGIN(bugprone-reserved-identifier)
ssize_t __real_pread(int fd, void *memory, size_t size, off_t offset);
ssize_t __wrap_pread(int fd, void *memory, size_t size, off_t offset);
ssize_t __real_pwrite(int fd, const void *memory, size_t size, off_t offset);
ssize_t __wrap_pwrite(int fd, const void *memory, size_t size, off_t offset);
int __real_fdatasync(int fd);
int __wrap_fdatasync(int fd);
// NOLINTEND(bugprone-reserved-identifier)

static struct faults none;
static struct faults *faults = &none;

__attribute__((constructor)) static void map_faults(void)
{
    const char *path = getenv("KVFERRY_TEST_FAULTS");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd >= 0) {
        faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        ASSERT(faults != MAP_FAILED);
        close(fd);
    }
}

static struct faults *faults_of(int fd)
{
    struct path file = {""};
    ssize_t length =
        readlink(path_format("/proc/self/fd/%d", fd).text, file.text, sizeof file.text - 1);
    return length > 0 && strstr(file.text, faults->only_path) ? faults : &none;
}

static void stall_while(const atomic_bool *stalls)
{
    if (*stalls) {
        faults->stalled_count++;
        while (*stalls) {
            poll(NULL, 0, 2);
        }
        faults->stalled_count--;
    }
}

ssize_t __wrap_pread(int fd, void *memory, size_t size, off_t offset)
{
    struct faults *own = faults_of(fd);
    stall_while(&own->stall_reads);
    errno = own->read_error;
    return errno != 0 ? -1 : __real_pread(fd, memory, size, offset);
}

ssize_t __wrap_pwrite(int fd, const void *memory, size_t size, off_t offset)
{
    struct faults *own = faults_of(fd);
    stall_while(&own->stall_writes);
    if (own->short_writes && size > 4096) {
        return __real_pwrite(fd, memory, 4096, offset);
    }
    if (own->write_error != 0 && own->failing_writes-- > 0) {
        errno = own->write_error;
        return -1;
    }
    return __real_pwrite(fd, memory, size, offset);
}

int __wrap_fdatasync(int fd)
{
    errno = faults_of(fd)->sync_error;
    return errno != 0 ? -1 : __real_fdatasync(fd);
}
