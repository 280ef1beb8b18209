// How many blocks of a trace hit in a cache of a given size. A hit is the longest prefix that the
// cache holds, and only a block with none behind it can leave.
#ifndef KVFERRY_TOOLS_REPLAY_CACHES_H
#define KVFERRY_TOOLS_REPLAY_CACHES_H

#include "tools/replay/trace.h"

// By the store's own policy, which is LRU unless it learns.
kvf_status replay_online(const struct trace *trace, uint64_t capacity, bool learns,
                         uint64_t *hit_count);

// By evicting the block that is next used last, which no policy can beat.
kvf_status replay_optimal(const struct trace *trace, uint64_t capacity, uint64_t *hit_count);

#endif
