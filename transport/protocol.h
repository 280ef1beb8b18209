// What passes over a link's TCP connection. Numbers are little-endian, as on every machine that
// kvferry runs on.
//
//   caller                       callee
//   hello                ->
//                        <-      hello
//   proof                ->
//                        <-      proof, or zeros and the end
//   FRAME_OFFER         <->      FRAME_OFFER
//   FRAME_READY         <->      FRAME_READY
//
// The hello and the proof keep their form in every version. The frames are those of the highest
// version that both hellos name.
#ifndef KVFERRY_TRANSPORT_PROTOCOL_H
#define KVFERRY_TRANSPORT_PROTOCOL_H

#include "transport/transport.h"

#define HELLO_MAGIC "kvferry"

enum {
    FRAMES_VERSION = 1,
    MAX_KEYS = 2,
    NONCE_BYTES = 32,
    BACKEND_NAME_BYTES = 16,
    MAX_CONTROL_FRAME_BYTES = 1 << 20,
};

struct version_range {
    uint16_t lowest;
    uint16_t highest;
};

struct hello {
    char magic[8];
    struct version_range frames;
    struct version_range messages;
    uint64_t node_id;
    uint64_t has_key;
    uint8_t nonce[NONCE_BYTES];
    char backend[BACKEND_NAME_BYTES];
    char address[TRANSPORT_ADDRESS_BYTES];
};

// For each key, HMAC-SHA-256 of the role's letter, the caller's hello and the callee's hello.
struct proof {
    kvf_digest by_key[MAX_KEYS];
};

enum frame_type {
    FRAME_OFFER = 1,   // for each rail a `struct offer`, its address and its key
    FRAME_READY = 2,   // the sender has joined every channel
    FRAME_REFUSAL = 3, // text: why the sender ends the link
    FRAME_MESSAGE = 4,
    FRAME_WANT = 5, // `struct want`s, on a lane that is not one-sided
    FRAME_POLL = 6, // the reader has slices in flight, on a lane with PACE_POLLS
    FRAME_TURN = 7, // hands over the library, on a lane with PACE_TURNS
};

struct link_frame {
    uint32_t body_bytes;
    uint32_t type;
};

struct offer {
    uint64_t memory_address;
    uint64_t memory_bytes;
    uint64_t max_slice_bytes;
    uint32_t address_bytes;
    uint32_t key_bytes;
    uint16_t card_kind;
    uint16_t pace;
    uint32_t is_one_sided;
};

struct want {
    uint64_t rail;
    uint64_t number;
    uint64_t offset;
    uint64_t size_bytes;
};

_Static_assert(sizeof(struct hello) == 352 && sizeof(struct proof) == 64, "fixed for good");

#endif
