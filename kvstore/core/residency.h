// Which chunks have room in which tier: taking it, giving it back, and the order of eviction.
#ifndef KVFERRY_KVSTORE_CORE_RESIDENCY_H
#define KVFERRY_KVSTORE_CORE_RESIDENCY_H

#include "kvstore/core/store.h"

// Call after any change to a chunk's shards, pins or holds. It frees dead shards, derives the
// chunk's summary and ranks, and may remove a chunk that has neither pin nor hold.
void residency_refresh(struct store *store, struct chunk *chunk);

// Gives a chunk that has just been attached its owner.
void residency_adopt(struct store *store, struct chunk *chunk, struct origin origin);

// Makes it the most recently used. `counts` is true just once for each request that uses it. The
// caller refreshes it.
void residency_use(struct store *store, struct chunk *chunk, bool counts);

// A shard of the chunk has been given room in the tier.
void residency_count(struct store *store, const struct chunk *chunk, const struct shard *shard,
                     enum tier tier);

void residency_pin(struct store *store, struct chunk *chunk);
void residency_unpin(struct store *store, struct chunk *chunk);

// Gives a shard of a pinned chunk room in RAM, evicting as needed. The caller sets its flag.
bool residency_take_ram(struct store *store, struct chunk *chunk, struct shard *shard,
                        int numa_node);

// Frees a shard's room in one tier. A shard that can then be read from neither is dead.
void residency_free(struct store *store, struct chunk *chunk, struct shard *shard, enum tier tier);

// The chunk that would leave the tier next, or NULL.
struct chunk *residency_victim(struct store *store, enum tier tier);

// Evicts one chunk from the tier. False if it has no candidate.
bool residency_evict(struct store *store, enum tier tier);

// Kills the chunk's shards in every tier, but for those with one of `spared_flags`. Returns
// whether any could be read.
bool residency_kill(struct store *store, struct chunk *chunk, uint32_t spared_flags);

#endif
