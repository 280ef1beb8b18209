#include "base/shared_memory.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/machine.h"

#define POPULATE_STEP_BYTES (16 * MIB)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 // Linux 6.1
#endif

// The kernel uses huge pages only at a multiple of their size.
void *shared_memory_map(int fd, uint64_t size_bytes)
{
    uint8_t *room = mmap(NULL, size_bytes + HUGE_PAGE_BYTES, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) {
        return NULL;
    }
    uint64_t lead = round_up((uintptr_t)room, HUGE_PAGE_BYTES) - (uintptr_t)room;
    void *memory =
        mmap(room + lead, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    int error = errno;
    munmap(room, memory == MAP_FAILED ? lead + size_bytes : lead);
    munmap(room + lead + size_bytes, HUGE_PAGE_BYTES - lead);
    if (memory == MAP_FAILED) {
        errno = error;
        return NULL;
    }
    madvise(memory, size_bytes, MADV_DONTFORK);
    madvise(memory, size_bytes, MADV_DONTDUMP);
    madvise(memory, size_bytes, MADV_HUGEPAGE);
    return memory;
}

// Most systems give shared memory huge pages only when asked this way. False if it is no use to
// go on; pages that somebody has pinned already just stay as they are.
static bool make_huge(uint8_t *memory, uint64_t size_bytes)
{
    for (uint64_t at = 0; at < size_bytes; at += HUGE_PAGE_BYTES) {
        populate_memory(memory + at, 1); // the kernel passes over an empty range
    }
    return madvise(memory, size_bytes, MADV_COLLAPSE) == 0 || errno == EAGAIN;
}

void shared_memory_populate(uint8_t *memory, uint64_t size_bytes, const atomic_bool *stop)
{
    bool wants_huge_pages = machine_allows_huge_pages();
    for (uint64_t at = 0; at < size_bytes && !*stop; at += POPULATE_STEP_BYTES) {
        uint64_t step_bytes = MIN(POPULATE_STEP_BYTES, size_bytes - at);
        wants_huge_pages = wants_huge_pages && make_huge(memory + at, step_bytes);
        populate_memory(memory + at, step_bytes);
    }
}
