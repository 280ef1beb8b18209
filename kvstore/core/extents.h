// Allocates runs of pages, in the RAM pool or in a drive's file.
//
// It takes the lowest run that fits. Shards allocated one after another thus lie side by side, for
// large DMAs, and a young pool stays within the slabs that clients pin first.
#ifndef KVFERRY_KVSTORE_CORE_EXTENTS_H
#define KVFERRY_KVSTORE_CORE_EXTENTS_H

#include "kvstore/core/arena.h"

struct extents {
    struct arena holes; // a treap by address; each node knows the largest hole beneath it
    uint32_t root;
    uint32_t slab_pages; // no run crosses a multiple of this
    uint64_t free_pages;
};

// It starts with nothing free. `page_count` bounds what may be given to it.
kvf_status extents_open(struct extents *extents, uint32_t page_count, uint32_t slab_pages);
void extents_close(struct extents *extents);

// Takes from a hole that starts at or after `from_page` if it can, and else from any.
bool extents_take(struct extents *extents, uint32_t page_count, uint32_t from_page,
                  uint32_t *first_page);
void extents_give(struct extents *extents, uint32_t first_page, uint32_t page_count);

#endif
