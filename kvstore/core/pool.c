#include "kvstore/core/pool.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

// Clients pin a slab at a time. Half a shard is lost at the end of each.
#define SLAB_BYTES GIB

// Sealed, so that no client can shrink the pool under the others.
static bool map_memfd(struct pool *pool, unsigned extra_flags)
{
    pool->fd =
        private_fd(memfd_create("kvferry-pool", MFD_CLOEXEC | MFD_ALLOW_SEALING | extra_flags));
    if (pool->fd >= 0 && ftruncate(pool->fd, (off_t)pool->size_bytes) == 0 &&
        fcntl(pool->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        pool->memory = shared_memory_map(pool->fd, pool->size_bytes);
    }
    if (!pool->memory) {
        int error = errno;
        close_fd(&pool->fd);
        errno = error;
        return false;
    }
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

static void *populate(void *argument)
{
    struct pool *pool = argument;
    shared_memory_populate(pool->memory, pool->size_bytes, &pool->closing);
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
