#include "tests/simulation/os/memory.h"

#include <search.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

enum {
    RUBBISH = 0xa5,
    MOST_RUBBISH_BYTES = 4096,
};

struct allocation {
    void *memory; // first, so that a pointer to one is a key
    size_t size;
    bool is_mapping;
    uint64_t made_ns;
    LIST_ENTRY(allocation) link;
};

REAL(void *, calloc, size_t count, size_t size);

static void *by_address;

static int compare(const void *left, const void *right)
{
    uintptr_t addresses[] = {(uintptr_t) * (void *const *)left, (uintptr_t) * (void *const *)right};
    return (addresses[0] > addresses[1]) - (addresses[0] < addresses[1]);
}

void *own_memory(size_t size)
{
    void *memory = real_calloc(1, size);
    ASSERT(memory != NULL);
    return memory;
}

static void *remember(void *memory, size_t size, bool is_mapping)
{
    if (memory && this_process()) {
        struct allocation *allocation = own_memory(sizeof *allocation);
        *allocation = (struct allocation){memory, size, is_mapping, .made_ns = now_ns};
        LIST_INSERT_HEAD(&this_process()->allocations, allocation, link);
        ASSERT(*(void **)tsearch(allocation, &by_address, compare) == allocation);
    }
    return memory;
}

// What a shared library has allocated is not known here.
static void forget(void *memory)
{
    struct allocation **found = tfind(&memory, &by_address, compare);
    if (found) {
        struct allocation *allocation = *found;
        tdelete(allocation, &by_address, compare);
        LIST_REMOVE(allocation, link);
        real_free(allocation);
    }
}

static bool is_refused(void)
{
    return fault_strikes(FAULT_NO_MEMORY) && fail_with(ENOMEM);
}

// What a reader of unset memory finds is then wrong, and the same in each run.
REPLACE(void *, malloc, size_t size)
{
    void *memory = is_refused() ? NULL : real_malloc(size);
    return memory ? remember(memset(memory, RUBBISH, MIN(size, MOST_RUBBISH_BYTES)), size, false)
                  : NULL;
}

REPLACE(void *, calloc, size_t count, size_t size)
{
    return is_refused() ? NULL : remember(real_calloc(count, size), count * size, false);
}

REPLACE(void *, aligned_alloc, size_t alignment, size_t size)
{
    return is_refused() ? NULL : remember(real_aligned_alloc(alignment, size), size, false);
}

REPLACE(void *, realloc, void *memory, size_t size)
{
    if (is_refused()) {
        return NULL;
    }
    forget(memory);
    return remember(real_realloc(memory, size), size, false);
}

REPLACE(char *, strdup, const char *text)
{
    return is_refused() ? NULL : remember(real_strdup(text), strlen(text), false);
}

REPLACE(char *, strndup, const char *text, size_t most)
{
    return is_refused() ? NULL : remember(real_strndup(text, most), most, false);
}

REPLACE(int, vasprintf, char **text, const char *format, va_list arguments)
{
    int length = is_refused() ? -1 : real_vasprintf(text, format, arguments);
    remember(length >= 0 ? *text : NULL, length, false);
    return length;
}

REPLACE(void, free, void *memory)
{
    if (memory) {
        forget(memory);
        real_free(memory);
    }
}

// A mapping that only reserves addresses is given back in pieces, and is not counted.
REPLACE(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    void *memory =
        is_refused() ? MAP_FAILED : real_mmap(address, size, protection, flags, fd, offset);
    return memory == MAP_FAILED || protection == PROT_NONE ? memory : remember(memory, size, true);
}

REPLACE(int, munmap, void *memory, size_t size)
{
    if (size > 0) {
        forget(memory);
    }
    return real_munmap(memory, size);
}

// Faulting pools in, and huge pages, would only cost time.
REPLACE(int, madvise, void *memory, size_t size, int advice)
{
    return 0;
}

void memory_require_none(const struct process *process)
{
    const struct allocation *left = LIST_FIRST(&process->allocations);
    REQUIRE(!left, "%zu bytes were left, which were allocated at %.6f", left->size,
            (double)left->made_ns / NS_PER_SECOND);
}

void memory_release(struct process *process)
{
    for (struct allocation *left = LIST_FIRST(&process->allocations), *next; left; left = next) {
        next = LIST_NEXT(left, link);
        if (left->is_mapping) {
            fake_munmap(left->memory, left->size);
        } else {
            fake_free(left->memory);
        }
    }
}
