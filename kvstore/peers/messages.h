// What stores say to each other. docs/formats.md has the conversation.
//
// A transport's message is one or more frames of kvstore/protocol.h. The side that connected asks.
// FETCH and RELEASE are a client's, but a fetch is answered with a peer_grant, and a release has no
// body. PURGE carries purge_rules; with the id 0 it only passes them on, and has no reply.
#ifndef KVFERRY_KVSTORE_PEERS_MESSAGES_H
#define KVFERRY_KVSTORE_PEERS_MESSAGES_H

#include "kvstore/protocol.h"

enum {
    PEER_PROTOCOL_VERSION = 1,
    MAX_LOCATE_KEYS = 1 << 15,
    MAX_LOCATED_TAILS = 1 << 15, // in one answer
    MAX_HOLDERS = 3,             // named for a key
};

// The directory knows a key by its first 8 bytes. A wrong hint costs a failed load, no more.
struct hint {
    uint64_t key;
    uint64_t parent;      // of a tail
    uint16_t covered;     // as in chunk_state; 0 withdraws the hint
    uint16_t tail_tokens; // 0 for a full chunk
    uint32_t unused;
};

struct locate_request {
    uint32_t key_count;
    uint32_t wants_tails;
};

// A node that holds a key; or, with `tail_tokens`, that some node holds such a tail beneath it.
struct location {
    uint64_t node_id;
    uint32_t key; // its place in the request
    uint16_t covered;
    uint16_t tail_tokens;
};

// Followed by each run's parent key, the fetched_pieces, and the namespace's description.
struct peer_grant {
    struct namespace_shape shape;
    struct origin origin;
    uint32_t piece_count;
    uint32_t lease_ms; // after which the holder may use the memory for something else
};

// A question about a lease, which is answered when there is news and renews it meanwhile.
struct claim_request {
    uint64_t id;
    uint32_t stage;       // as last answered
    uint32_t ready_count; // likewise
    uint32_t wait_ms;     // after this long it is answered all the same
    uint32_t is_early;    // the lease may not have been asked for yet
};

enum claim_stage {
    CLAIM_NOT_YET, // there is no lease so far
    CLAIM_FILLING,
    CLAIM_FILLED, // no more chunks will come
};

// Followed by the runs of the chunks that have become ready.
struct claim_reply {
    uint32_t stage;
    uint32_t ready_count;
    uint64_t first_key; // the start of the first chunk's, once there is a lease
};

struct peer_status {
    uint64_t used_bytes[2]; // of RAM and disk
    uint64_t capacity_bytes[2];
    uint64_t chunk_count;
    uint64_t is_spare; // no engine is connected to it
};

#endif
