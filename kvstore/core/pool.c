#include "kvstore/core/pool.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

// Clients pin a slab at a time. Half a shard is lost at the end of each.
#define SLAB_BYTES GIB
#define HUGE_PAGE_BYTES (2 * MIB)
#define POPULATE_STEP_BYTES (16 * MIB)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 // Linux 6.1
#endif

// At a multiple of the size of a huge page, which the kernel needs in order to use them.
static void *map_aligned(int fd, uint64_t size_bytes)
{
    uint8_t *room = mmap(NULL, size_bytes + HUGE_PAGE_BYTES, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) {
        return MAP_FAILED;
    }
    uint64_t lead = round_up((uintptr_t)room, HUGE_PAGE_BYTES) - (uintptr_t)room;
    void *memory =
        mmap(room + lead, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    int error = errno;
    munmap(room, memory == MAP_FAILED ? lead + size_bytes : lead);
    munmap(room + lead + size_bytes, HUGE_PAGE_BYTES - lead);
    errno = error;
    return memory;
}

// Sealed, so that no client can shrink the pool under the others.
static bool map_memfd(struct pool *pool, unsigned extra_flags)
{
    pool->fd =
        private_fd(memfd_create("kvferry-pool", MFD_CLOEXEC | MFD_ALLOW_SEALING | extra_flags));
    void *memory = MAP_FAILED;
    if (pool->fd >= 0 && ftruncate(pool->fd, (off_t)pool->size_bytes) == 0 &&
        fcntl(pool->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        memory = map_aligned(pool->fd, pool->size_bytes);
    }
    if (memory == MAP_FAILED) {
        int error = errno;
        close_fd(&pool->fd);
        errno = error;
        return false;
    }
    pool->memory = memory;
    madvise(memory, pool->size_bytes, MADV_DONTFORK);
    madvise(memory, pool->size_bytes, MADV_DONTDUMP);
    madvise(memory, pool->size_bytes, MADV_HUGEPAGE);
    return true;
}

static void spread_over_nodes(struct pool *pool)
{
    uint64_t nodes = machine_numa_nodes();
    uint64_t node_count = (uint64_t)__builtin_popcountll(nodes);
    uint64_t slab_count = divide_up(pool->size_bytes, pool->slab_bytes);
    if (node_count < 2 || slab_count < node_count) {
        return;
    }
    for (uint64_t i = 0; i < node_count; i++, nodes &= nodes - 1) {
        int node = __builtin_ctzll(nodes);
        uint64_t begin = slab_count * i / node_count * pool->slab_bytes;
        uint64_t end = MIN(slab_count * (i + 1) / node_count * pool->slab_bytes, pool->size_bytes);
        uint64_t mask[2] = {(uint64_t)1 << node};
        // Where this is refused, as in many containers, the kernel places the pages.
        syscall(SYS_mbind, pool->memory + begin, end - begin, MPOL_PREFERRED, mask, 8 * sizeof mask,
                0);
        pool->node_first_page[node] = (uint32_t)(begin / PAGE_BYTES);
    }
}

// Most systems give shared memory huge pages only when asked this way. False if it is no use to
// go on; pages that a client has pinned already just stay as they are.
static bool make_huge(uint8_t *memory, uint64_t size_bytes)
{
    for (uint64_t at = 0; at < size_bytes; at += HUGE_PAGE_BYTES) {
        populate_memory(memory + at, PAGE_BYTES); // the kernel passes over an empty range
    }
    return madvise(memory, size_bytes, MADV_COLLAPSE) == 0 || errno == EAGAIN;
}

static void *populate(void *argument)
{
    struct pool *pool = argument;
    bool wants_huge_pages = !pool->has_huge_pages && machine_allows_huge_pages();
    for (uint64_t at = 0; at < pool->size_bytes && !pool->closing; at += POPULATE_STEP_BYTES) {
        uint64_t size_bytes = MIN(POPULATE_STEP_BYTES, pool->size_bytes - at);
        wants_huge_pages = wants_huge_pages && make_huge(pool->memory + at, size_bytes);
        populate_memory(pool->memory + at, size_bytes);
    }
    return NULL;
}

kvf_status pool_open(struct pool *pool, uint64_t size_bytes)
{
    *pool = (struct pool){
        .fd = -1, .size_bytes = round_down(size_bytes, PAGE_BYTES), .slab_bytes = SLAB_BYTES};
    pool->has_huge_pages =
        pool->size_bytes % HUGE_PAGE_BYTES == 0 && map_memfd(pool, MFD_HUGETLB | MFD_HUGE_2MB);
    if (!pool->has_huge_pages && !map_memfd(pool, 0)) {
        return FAIL(KVF_NO_MEMORY, "cannot make a RAM pool of %s: %s", format_size(size_bytes).text,
                    error_text(errno));
    }
    spread_over_nodes(pool);
    uint32_t page_count = (uint32_t)(pool->size_bytes / PAGE_BYTES);
    TRY(extents_open(&pool->extents, page_count, SLAB_BYTES / PAGE_BYTES));
    extents_give(&pool->extents, 1, page_count - 1);
    TRY(thread_start(&pool->populator, "kvf-populate", populate, pool));
    pool->has_populator = true;
    return KVF_OK;
}

void pool_close(struct pool *pool)
{
    pool->closing = true;
    if (pool->has_populator) {
        pthread_join(pool->populator, NULL);
    }
    if (pool->memory) {
        munmap(pool->memory, pool->size_bytes);
        close_fd(&pool->fd);
    }
    extents_close(&pool->extents);
}

bool pool_take(struct pool *pool, uint32_t page_count, int numa_node, uint32_t *first_page)
{
    bool known = numa_node >= 0 && numa_node < MAX_NUMA_NODES;
    uint32_t from_page = known ? pool->node_first_page[numa_node] : 0;
    return extents_take(&pool->extents, page_count, from_page, first_page);
}
