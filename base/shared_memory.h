// Mappings of the RAM pool, in huge pages where the system has them. Drives, network cards and
// copies between processes all work page by page, so they run far faster on those.
#ifndef KVFERRY_BASE_SHARED_MEMORY_H
#define KVFERRY_BASE_SHARED_MEMORY_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/util.h"

#define HUGE_PAGE_BYTES (2 * MIB)

// Readable and writable, and left out of forks and core dumps. NULL with errno set if it fails.
void *shared_memory_map(int fd, uint64_t size_bytes);

// Faults the pages in without changing their bytes. Returns early once `stop` is set.
void shared_memory_populate(uint8_t *memory, uint64_t size_bytes, const atomic_bool *stop);

#endif
