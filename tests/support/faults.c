#include "tests/support/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/files.h"
#include "tests/support/wrap.h"
#include "transport/transport.h"

WRAP(pread);
WRAP(pwrite);
WRAP(fdatasync);
WRAP(transport_read);
WRAP(transport_drop);
WRAP(transport_next_event);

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

ssize_t fake_pread(int fd, void *memory, size_t size, off_t offset)
{
    struct faults *own = faults_of(fd);
    stall_while(&own->stall_reads);
    errno = own->read_error;
    return errno != 0 ? -1 : real_pread(fd, memory, size, offset);
}

ssize_t fake_pwrite(int fd, const void *memory, size_t size, off_t offset)
{
    struct faults *own = faults_of(fd);
    stall_while(&own->stall_writes);
    if (own->short_writes && size > 4096) {
        return real_pwrite(fd, memory, 4096, offset);
    }
    if (own->write_error != 0 && own->failing_writes-- > 0) {
        errno = own->write_error;
        return -1;
    }
    return real_pwrite(fd, memory, size, offset);
}

int fake_fdatasync(int fd)
{
    errno = faults_of(fd)->sync_error;
    return errno != 0 ? -1 : real_fdatasync(fd);
}

struct stalled_read {
    link_id link; // 0 once it has been let go
    uint64_t tag;
    struct buffer pieces;
};

static struct buffer stalled_reads;

// Those of one link, or with 0 all.
static void let_reads_go(struct transport *transport, link_id link)
{
    struct stalled_read *reads = stalled_reads.data;
    for (size_t i = 0; i < BUFFER_COUNT(stalled_reads, *reads); i++) {
        if (reads[i].link != 0 && (link == 0 || reads[i].link == link)) {
            size_t count = BUFFER_COUNT(reads[i].pieces, struct transport_piece);
            ASSERT(real_transport_read(transport, reads[i].link, reads[i].pieces.data, count,
                                       reads[i].tag) == KVF_OK);
            buffer_free(&reads[i].pieces);
            reads[i].link = 0;
            faults->stalled_count--;
        }
    }
}

kvf_status fake_transport_read(struct transport *transport, link_id link,
                               const struct transport_piece *pieces, size_t piece_count,
                               uint64_t tag)
{
    if (!faults->stall_peer_reads) {
        return real_transport_read(transport, link, pieces, piece_count, tag);
    }
    struct stalled_read read = {.link = link, .tag = tag};
    buffer_append(&read.pieces, pieces, piece_count * sizeof *pieces);
    BUFFER_PUSH(&stalled_reads, read);
    faults->stalled_count++;
    return KVF_OK;
}

void fake_transport_drop(struct transport *transport, link_id link)
{
    real_transport_drop(transport, link);
    let_reads_go(transport, link);
}

bool fake_transport_next_event(struct transport *transport, struct transport_event *event)
{
    if (!faults->stall_peer_reads) {
        let_reads_go(transport, 0);
    }
    return real_transport_next_event(transport, event);
}
