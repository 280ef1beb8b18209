#include "base/machine.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files.h"

static uint64_t read_limit(const char *path)
{
    char text[32];
    uint64_t limit = read_text_file(path, text, sizeof text) ? strtoull(text, NULL, 10) : 0;
    return limit > 0 ? limit : UINT64_MAX;
}

// The lowest limit on the way from our control group up to the root.
static uint64_t control_group_limit(void)
{
    uint64_t limit = read_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes");
    char text[PATH_MAX];
    char *group =
        read_text_file("/proc/self/cgroup", text, sizeof text) ? strstr(text, "0::/") : NULL;
    if (!group) {
        return limit;
    }
    group += strlen("0::");
    char *end = group + strcspn(group, "\n");
    for (; end; end = strrchr(group, '/')) {
        *end = '\0';
        uint64_t own = read_limit(path_format("/sys/fs/cgroup%s/memory.max", group).text);
        limit = MIN(limit, own);
    }
    return limit;
}

uint64_t machine_memory_bytes(void)
{
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t limit = control_group_limit();
    return MIN(physical, limit);
}

uint32_t machine_processor_count(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return (uint32_t)sysconf(_SC_NPROCESSORS_ONLN);
    }
    return (uint32_t)CPU_COUNT(&allowed);
}

uint64_t machine_numa_nodes(void)
{
    uint64_t mask[16] = {0}; // the kernel wants room for every node that could exist
    long result =
        syscall(SYS_get_mempolicy, NULL, mask, 8 * sizeof mask, NULL, MPOL_F_MEMS_ALLOWED);
    return result == 0 ? mask[0] : 0;
}

bool machine_allows_huge_pages(void)
{
    char all[128];
    char shared[128];
    return read_text_file("/sys/kernel/mm/transparent_hugepage/enabled", all, sizeof all) &&
           read_text_file("/sys/kernel/mm/transparent_hugepage/shmem_enabled", shared,
                          sizeof shared) &&
           !strstr(all, "[never]") && !strstr(shared, "[deny]");
}

void populate_memory(void *memory, size_t size_bytes)
{
    if (madvise(memory, size_bytes, MADV_POPULATE_WRITE) == 0 || errno != EINVAL) {
        return;
    }
    // Before Linux 5.14. Reading a page of shared memory allocates it too.
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t offset = 0; offset < size_bytes; offset += page_bytes) {
        (void)((volatile const char *)memory)[offset];
    }
}

void prepare_to_serve(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}
