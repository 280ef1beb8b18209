// Chunks by key, the tree that they form, and their shards. It holds state and decides nothing.
#ifndef KVFERRY_KVSTORE_CORE_INDEX_H
#define KVFERRY_KVSTORE_CORE_INDEX_H

#include "base/buffer.h"
#include "kvstore/core/arena.h"
#include "kvstore/core/catalog.h"
#include "kvstore/eviction/kinds.h"

enum shard_flag {
    SHARD_FILLING = 1 << 0, // a client is writing its RAM
    SHARD_IN_RAM = 1 << 1,
    SHARD_READING = 1 << 2, // a drive is writing its RAM
    SHARD_WRITING = 1 << 3, // a drive is reading its RAM
    SHARD_ON_DISK = 1 << 4,
    SHARD_RECORDED = 1 << 5, // a drive's index has a record that begins with this shard
    SHARD_DEAD = 1 << 6,     // gone for readers; its room is freed once the chunk has no pins

    SHARD_READABLE = SHARD_IN_RAM | SHARD_ON_DISK,
    SHARD_HAS_RAM = SHARD_FILLING | SHARD_IN_RAM | SHARD_READING,
    SHARD_HAS_DISK = SHARD_WRITING | SHARD_ON_DISK,
};

struct shard {
    uint32_t next; // within the chunk, by group, head and first layer
    uint32_t page_count;
    uint32_t first_page[TIERS];
    uint16_t head;
    uint16_t first_layer;
    uint16_t layer_count;
    uint8_t group;
    uint8_t drive;
    uint8_t flags;
};

// A chunk without `space` is a placeholder: a chain's root, a lost parent, or a key that is held.
struct chunk {
    kvf_digest key;
    struct origin origin;
    struct space *space;
    struct usage usage;
    TAILQ_ENTRY(chunk) write_link;
    uint64_t queued_ns; // when it joined the write queue; 0 outside it
    uint32_t next_in_bucket;
    uint32_t parent;
    uint32_t first_shard;
    uint32_t first_tail; // the distinct lengths of the short chunks beneath it
    uint32_t child_count;
    uint32_t children_in[TIERS];
    uint32_t pins;  // tickets and disk jobs, which may touch its memory
    uint32_t holds; // which only keep it from eviction
    uint32_t home;  // the link over which the directory was told of it
    uint16_t anchor;
    uint16_t token_count;

    // Derived from the shards by residency_refresh.
    uint16_t covered; // a bit for each group that is complete
    uint16_t covered_in_ram;
    bool in_tier[TIERS];  // some shard has room there
    bool whole_in[TIERS]; // every shard can be read from there

    uint8_t party; // by its tenant's quota
    bool superseded : 1;
    bool is_copy : 1;      // another node keeps it
    bool was_declined : 1; // by the disk, when it was last offered
    bool awaits_disk : 1;  // must not leave RAM while it is queued for writing
};

struct tail {
    uint32_t next;
    uint32_t chunk_count;
    uint32_t token_count;
};

struct index {
    struct arena chunks;
    struct arena shards;
    struct arena tails;
    uint32_t *buckets;
    uint32_t bucket_count; // a power of two
};

static inline uint64_t shard_size_bytes(const struct shard *shard)
{
    return (uint64_t)shard->page_count * PAGE_BYTES;
}

// In the pool, or in its drive's data file.
static inline uint64_t shard_offset(const struct shard *shard, enum tier tier)
{
    return (uint64_t)shard->first_page[tier] * PAGE_BYTES;
}

// The accessors give NULL for id 0.
static inline struct chunk *index_chunk(const struct index *index, uint32_t id)
{
    return id ? (struct chunk *)index->chunks.records + id : NULL;
}

static inline struct shard *index_shard(const struct index *index, uint32_t id)
{
    return id ? (struct shard *)index->shards.records + id : NULL;
}

static inline struct tail *index_tail(const struct index *index, uint32_t id)
{
    return id ? (struct tail *)index->tails.records + id : NULL;
}

static inline uint32_t index_chunk_id(const struct index *index, const struct chunk *chunk)
{
    return (uint32_t)(chunk - (const struct chunk *)index->chunks.records);
}

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared
#define FOR_EACH_SHARD(name, index, chunk)                                                         \
    for (struct shard *name = index_shard(index, (chunk)->first_shard); name;                      \
         name = index_shard(index, name->next))
// NOLINTEND(bugprone-macro-parentheses)

kvf_status index_open(struct index *index, uint64_t page_count);
void index_close(struct index *index);

// Makes the table large enough for this many chunks, if memory allows.
void index_expect(struct index *index, uint64_t chunk_count);

// Whether this many more chunks, with their parents, and shards can be added.
bool index_has_room(const struct index *index, uint64_t chunk_count, uint64_t shard_count);

struct chunk *index_find(const struct index *index, const kvf_digest *key);

// Finds the chunk, or adds a placeholder. The functions that add need index_has_room.
struct chunk *index_add(struct index *index, const kvf_digest *key);

// Makes a placeholder a chunk of `space` beneath `parent_key`.
void index_attach(struct index *index, struct chunk *chunk, struct space *space,
                  const kvf_digest *parent_key, uint16_t token_count);

// Makes a chunk with no shards a placeholder again.
void index_detach(struct index *index, struct chunk *chunk);

// Removes the chunk if it is a placeholder that nothing refers to.
void index_collect(struct index *index, struct chunk *chunk);

struct shard *index_add_shard(struct index *index, struct chunk *chunk, struct shard shard);

// The first live shard with one of `flags` that has `layer` of that head, or NULL.
struct shard *index_find_shard(const struct index *index, const struct chunk *chunk, uint32_t group,
                               uint32_t head, uint32_t layer, uint32_t flags);

// Whether live shards with one of `flags` have all the run's layers of a head.
bool index_has_head(const struct index *index, const struct chunk *chunk,
                    const struct shard_run *run, uint32_t head, uint32_t flags);

// A bit for each group of which live shards with one of `flags` have every head and layer.
uint16_t index_covered_groups(const struct index *index, const struct chunk *chunk, uint32_t flags);

// Appends a shard_run of every head and layer for each of those groups that the chunk has whole.
void index_list_runs(const struct chunk *chunk, uint32_t groups, struct buffer *runs);

uint64_t index_used_bytes(const struct index *index);

#endif
