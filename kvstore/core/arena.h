// Equal records with 32-bit ids and fixed addresses. The address space is taken at the start, and
// memory only as records are used. Id 0 is never given out, and so stands for none.
#ifndef KVFERRY_KVSTORE_CORE_ARENA_H
#define KVFERRY_KVSTORE_CORE_ARENA_H

#include "kvferry.h"

struct arena {
    void *records;
    size_t record_bytes;
    uint32_t capacity;
    uint32_t next_unused; // every id ever given out is below this
    uint32_t first_free;
    uint32_t count;
};

kvf_status arena_open(struct arena *arena, size_t record_bytes, uint32_t capacity);
void arena_close(struct arena *arena);

// A zeroed record, or 0 if there is none left.
uint32_t arena_take(struct arena *arena);

// The record reads as zeros afterwards, but for its first four bytes.
void arena_give(struct arena *arena, uint32_t id);

static inline uint64_t arena_used_bytes(const struct arena *arena)
{
    return (uint64_t)arena->next_unused * arena->record_bytes;
}

#endif
