// What a client and the store say over the Unix socket. docs/formats.md has the conversation.
//
// A message is a frame and a body of `body_bytes`, a multiple of 8. A reply repeats the type and id
// of its request. A reply whose status is not KVF_OK has text for its body, or none.
#ifndef KVFERRY_KVSTORE_PROTOCOL_H
#define KVFERRY_KVSTORE_PROTOCOL_H

#include "kvferry.h"

#define PROTOCOL_MAGIC "kvferry"

enum {
    PROTOCOL_VERSION = 1,
    MAX_BODY_BYTES = 64 << 20,
    MAX_DESCRIPTION_BYTES = 32 << 10,
    MAX_CHANGES = 1 << 16, // that wait for a watcher
    MAX_GROUPS = 16,
    MAX_HEADS = 1024,
    MAX_LAYERS = 1024,
    MAX_RUNS = 1024, // in one fetch
    PAGE_BYTES = 4096,
};

enum message_type {
    MESSAGE_HELLO = 1,   // hello_request -> hello_reply, with the pool's memfd if asked for
    MESSAGE_LOOKUP = 2,  // lookup_request, keys, their anchors -> lookup_reply, tail_places,
                         // chunk_states
    MESSAGE_OUTCOME = 3, // lookup_outcome; no reply
    MESSAGE_RESERVE = 4, // reserve_request, reserve_runs, description -> a uint64_t for each head:
                         // where in the pool to write its shard, or 0 if the store has it
    MESSAGE_PUBLISH = 5, // with a reserve's id: the key of a tail now superseded, or 0 -> nothing
    MESSAGE_FETCH = 6,   // fetch_request, shard_runs -> fetched_pieces
    MESSAGE_RELEASE = 7, // with a reserve's or a fetch's id, answered or not: a uint64_t for each
                         // piece that failed its checksum; no reply
    MESSAGE_HOLD = 8,    // hold_request, keys -> nothing
    MESSAGE_UNHOLD = 9,  // a hold's id; no reply
    MESSAGE_FLUSH = 10,  // nothing -> nothing
    MESSAGE_PURGE = 11,  // purge_request -> how many chunks, a uint64_t; the nodes missed, as text
    MESSAGE_STAT = 12,   // nothing -> JSON
    MESSAGE_WATCH = 13,  // nothing -> from then on, replies of chunk_changes; an empty one if
                         // there were too many

    MESSAGE_HANDOFF_GIVE = 14,    // handoff_request, keys -> handoff_news, at once and on changes
    MESSAGE_HANDOFF_TAKE = 15,    // handoff_request, keys, the giving node's name -> likewise
    MESSAGE_HANDOFF_FINISH = 16,  // with a give's id: all is stored, and the lease stays; no reply
    MESSAGE_HANDOFF_ABANDON = 17, // with either's id, over or not: its lease ends; no reply
    MESSAGE_PREFETCH = 18,        // prefetch_request, shard_runs; no reply

    // Between stores only: see kvstore/peers/messages.h.
    MESSAGE_HINTS = 64,   // hints; no reply
    MESSAGE_LOCATE = 65,  // locate_request, a uint64_t for each key -> locations
    MESSAGE_OFFER = 66,   // fetch_request, shard_runs -> nothing, once they have been fetched
    MESSAGE_SUSPECT = 67, // a key; no reply
    MESSAGE_STATUS = 68,  // peer_status, unasked, to the side that connected
    MESSAGE_CLAIM = 69,   // claim_request -> claim_reply, shard_runs
    MESSAGE_UNLEASE = 70, // a hand-off's id; no reply
};

struct frame {
    uint32_t body_bytes;
    uint16_t type;
    uint16_t status;
    uint64_t id;
};

// This message keeps its form in every version.
struct hello_request {
    char magic[8];
    uint16_t lowest_version;
    uint16_t highest_version;
    uint32_t wants_pool;
};

struct hello_reply {
    uint64_t version;
    uint64_t epoch; // differs from run to run of the store
    uint64_t pool_bytes;
    uint64_t slab_bytes; // no shard crosses a multiple of this
    uint64_t compresses; // a bit for each kvf_memory whose pages are to be stored coded
};

// The first page of the pool, which only the store writes.
struct pool_board {
    _Atomic uint64_t generation; // of the last purge: a client stamps each store with it
};

enum tail_scope {
    TAILS_NONE,
    TAILS_OF_LAST,
    TAILS_OF_ALL
};

// With tails asked for, the keys are a chain and the first is its root.
struct lookup_request {
    uint32_t key_count;
    uint16_t needed_groups; // stop at the first chunk that lacks one of these
    uint8_t tails;
    uint8_t is_local;
};

struct lookup_reply {
    uint32_t state_count; // for the keys before the stop, and for the key that caused it
    uint32_t tail_count;
    uint32_t peers_unasked; // though they may have more
    uint32_t unused;
    uint64_t disk_bytes_per_second; // as measured, or 0
    uint64_t peer_bytes_per_second;
};

struct tail_place {
    uint32_t parent; // index of a key
    uint32_t token_count;
};

// A bit for each group of which every head and layer is there.
struct chunk_state {
    uint16_t covered;
    uint16_t in_ram;
    uint16_t at_peers; // and not here
    uint16_t has_shards;
    uint64_t disk_bytes; // that are not in RAM
};

// What the client made of a lookup, for the metrics.
struct lookup_outcome {
    uint32_t asked_tokens;
    uint32_t matched_tokens;
    uint64_t saw_shards;
};

struct group_shape {
    uint16_t attention;
    uint16_t head_count;
    uint16_t layer_count;
    uint16_t unused;
};

// All that the store needs to know of a namespace. Also a disk record.
struct namespace_shape {
    kvf_digest id;
    uint32_t chunk_tokens;
    uint32_t group_count;
    struct group_shape groups[MAX_GROUPS];
};

// What a purge can select a chunk by, besides its namespace.
struct origin {
    kvf_digest salt; // of the tenant and the salt; with the namespace it gives the chain's root
    uint64_t tenant;
};

// Some heads and layers of one group of one chunk.
struct shard_run {
    kvf_digest key;
    uint16_t group;
    uint16_t first_head;
    uint16_t head_count;
    uint16_t first_layer;
    uint16_t layer_count;
    uint16_t token_count;
    uint16_t counted_tokens; // for the metrics: not 0 in just one run of a chunk, over all ranks
    uint16_t anchor;         // picks the node that is told of the chunk: see prompt_anchor
};

// Heads whose shards differ in size are runs of their own.
struct reserve_run {
    struct shard_run run;
    kvf_digest parent;
    uint64_t shard_bytes;
};

struct fetch_request {
    uint32_t run_count;
    uint32_t timeout_ms;
    int32_t numa_node; // where new room should lie, or -1
    uint32_t waits_for_disk;
};

struct reserve_request {
    struct fetch_request common;
    struct namespace_shape shape;
    struct origin origin;
    uint64_t generation;
    uint64_t after_id; // of the reserve with the first run's parent, which this must not overtake
};

// Layers `first_layer` and on are to be read from the shard at `offset`.
struct fetched_piece {
    uint64_t offset;
    uint32_t shard_bytes;
    uint16_t run;
    uint16_t head;
    uint16_t shard_first_layer;
    uint16_t shard_layer_count;
    uint16_t first_layer;
    uint16_t layer_count;
};

struct prefetch_request {
    uint64_t run_bytes; // on average
    uint32_t run_count;
    uint32_t unused;
};

struct hold_request {
    uint64_t id;
    uint32_t key_count;
    uint32_t unused;
};

struct handoff_request {
    uint64_t id;
    uint64_t size_bytes; // against the budget
    uint32_t key_count;
    uint32_t group_count;
    uint32_t first_chunks[MAX_GROUPS]; // the decode needs each group only from there on
    uint32_t timeout_ms; // how long a finished lease waits for a claim, or a take for a chunk
    uint32_t flags;      // KVF_HANDOFF_*
};

// Followed by this node's name, as text.
struct handoff_news {
    uint32_t is_over;     // a give has its lease; a take has all its chunks
    uint32_t ready_count; // of a take's chunks, from the first on
    uint32_t peer_tokens; // that came from the other node
    uint32_t unused;
};

struct purge_request {
    kvf_digest target;
    uint64_t is_local;
};

struct chunk_change {
    kvf_digest key;
    uint64_t tier; // a kvf_tier
};

struct origin origin_of(const char *tenant, const char *salt);

// A purge's target is a namespace's id, an origin's salt, all zeros for everything, or this.
kvf_digest purge_target_of_tenant(uint64_t tenant);

#endif
