// What a library must do to carry bulk data. Each is a module, in modules/.
//
// A rail is one card with our memory registered on it. A channel is one link's share of a rail,
// and has a worker or an endpoint to itself: destroying that is the only way that the libraries
// offer to stop a transfer without the peer's help. One thread at a time makes the calls on a
// rail and its channels.
#ifndef KVFERRY_TRANSPORT_BACKEND_H
#define KVFERRY_TRANSPORT_BACKEND_H

#include "base/module.h"
#include "base/util.h"

enum {
    CARD_NAME_BYTES = 72,
    MAX_SLICES = 64, // in flight on a channel
};

// These and the paces are sent to peers.
enum card_kind {
    CARD_TCP = 1,
    CARD_SHARED_MEMORY = 2,
    CARD_RDMA = 3,
};

// How a channel learns that it has work.
enum pace {
    PACE_WAKES = 1, // by a descriptor
    PACE_POLLS = 2, // it has none, and is polled for as long as the reader says that it reads
    PACE_TURNS = 3, // the two ends share locks, so only one of them may be in the library at a time
};

struct card {
    enum card_kind kind;
    char name[CARD_NAME_BYTES]; // "eth0", "shm" or "mlx5_0:1"
};

// A module cannot see the symbols of the program that loads it.
struct backend_host {
    PRINTF_LIKE(1) void (*set_error)(const char *format, ...);
    PRINTF_LIKE(2) void (*log)(kvf_log_level level, const char *format, ...);
};

struct rail_params {
    const struct backend_host *host; // lasts for good
    struct card card;
    bool acts_as_rdma;
    void *memory;
    uint64_t memory_bytes;
    uint64_t secret; // random, for a library that lets us choose the memory key
};

// What the other end needs in order to reach a channel and read through it.
struct channel_contact {
    const void *address;
    size_t address_bytes;
    const void *key; // a reader keeps its own to itself
    size_t key_bytes;
    uint64_t memory_address; // what the library calls the first byte
};

// What it points to lasts as long as the channel.
struct channel_facts {
    struct channel_contact contact;
    enum pace pace;
    int wait_fd;       // with PACE_WAKES
    bool is_one_sided; // if not, a slice arrives only once the peer has called `serve` for it
    uint64_t max_slice_bytes;
    uint64_t window_bytes; // enough in flight to keep it busy
};

// One operation of the library. It stays in place until it is done or its channel is closed.
struct slice {
    void *library_room[8]; // first, and as large as FI_CONTEXT2 asks
    uint8_t *local;
    uint64_t remote_offset;
    uint64_t size_bytes;
    uint64_t number;
    bool is_done;
};

struct rail;
struct channel;

// Whatever a failed open leaves in its result must still be closed. After any other failure but
// KVF_BUSY a channel is good only for closing.
struct backend {
    struct module_header header;
    kvf_status (*open_rail)(const struct rail_params *params, struct rail **rail);
    void (*close_rail)(struct rail *rail);

    kvf_status (*open_channel)(struct rail *rail, struct channel **channel,
                               struct channel_facts *facts);
    kvf_status (*join)(struct channel *channel, const struct channel_contact *peer);
    void (*settle)(struct channel *channel); // both ends have joined; may be NULL

    // KVF_BUSY asks for progress and another try.
    kvf_status (*read)(struct channel *channel, struct slice *slice);
    kvf_status (*serve)(struct channel *channel, const struct slice *slice);

    // A bounded amount of work. KVF_PENDING says that there may be more; after KVF_OK `wait_fd`
    // tells when there is.
    kvf_status (*progress)(struct channel *channel);

    // Nothing writes to a slice's memory once this has returned.
    void (*close_channel)(struct channel *channel);
};

#endif
