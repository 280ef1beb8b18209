#include "kvstore/core/arena.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/status.h"

// Past this size an arena takes huge pages, which spare a large index its faults and TLB misses.
#define SMALL_PAGES_BYTES (4 * MIB)

static size_t mapped_bytes(const struct arena *arena)
{
    return ((size_t)arena->capacity + 1) * arena->record_bytes;
}

static void *record_of(const struct arena *arena, uint32_t id)
{
    return (char *)arena->records + id * arena->record_bytes;
}

kvf_status arena_open(struct arena *arena, size_t record_bytes, uint32_t capacity)
{
    *arena = (struct arena){.record_bytes = record_bytes, .capacity = capacity, .next_unused = 1};
    size_t size = mapped_bytes(arena);
    char *records = mmap(NULL, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (records == MAP_FAILED) {
        return FAIL(KVF_NO_MEMORY, "cannot reserve address space for the index: %s",
                    error_text(errno));
    }
    if (size > SMALL_PAGES_BYTES) {
        madvise(records + SMALL_PAGES_BYTES, size - SMALL_PAGES_BYTES, MADV_HUGEPAGE);
    }
    arena->records = records;
    return KVF_OK;
}

void arena_close(struct arena *arena)
{
    if (arena->records) {
        munmap(arena->records, mapped_bytes(arena));
    }
    *arena = (struct arena){0};
}

uint32_t arena_take(struct arena *arena)
{
    if (arena->count == arena->capacity) {
        return 0;
    }
    arena->count++;
    uint32_t id = arena->first_free;
    if (id == 0) {
        return arena->next_unused++;
    }
    memcpy(&arena->first_free, record_of(arena, id), sizeof id);
    memset(record_of(arena, id), 0, sizeof id);
    return id;
}

void arena_give(struct arena *arena, uint32_t id)
{
    ASSERT(id != 0 && id < arena->next_unused && arena->count > 0);
    memset(record_of(arena, id), 0, arena->record_bytes);
    memcpy(record_of(arena, id), &arena->first_free, sizeof id);
    arena->first_free = id;
    arena->count--;
}
