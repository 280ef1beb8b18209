// Bytes between the stores of a cluster: messages, and reads of one another's memory.
//
// A transport has a thread of its own. One other thread, the owner, makes these calls, none of
// which waits for the network. A link carries messages both ways; the side that connected may read.
#ifndef KVFERRY_TRANSPORT_TRANSPORT_H
#define KVFERRY_TRANSPORT_TRANSPORT_H

#include "kvferry.h"

enum {
    TRANSPORT_ADDRESS_BYTES = KVF_NODE_BYTES,
    TRANSPORT_MAX_MESSAGE_BYTES = 8 << 20,
};

struct transport_params {
    const char *backend;        // "ucx" or "libfabric"; NULL is the default of those that load
    const char *listen_address; // HOST:PORT, or NULL; beyond loopback only with a key
    const char *own_address;    // how peers reach this node; NULL is as it listens
    const char *key_file;       // or NULL. One key a line: two during a rotation
    const char *devices;        // "mlx5_0,mlx5_1", "eth0" or "shm"; NULL is all RDMA cards, or TCP
    bool refuses_tcp;           // for bulk data
    bool forces_one_sided;      // for tests: treats any lane as it would an RDMA card
    uint16_t lowest_version;    // of the owner's messages
    uint16_t highest_version;
    void *memory; // what peers may read, and where reads land
    uint64_t memory_bytes;
    int wakeup_fd; // an eventfd, signalled when there are events
};

// Never 0, and never used twice. Calls on a link that is down do nothing, but a read still ends.
typedef uint64_t link_id;

enum transport_event_kind {
    // Both sides have proved their key, and the link takes messages and reads.
    TRANSPORT_LINK_UP,
    // Exactly once for each link that was connected or came up, and after its reads have ended or
    // been failed; no message follows it.
    TRANSPORT_LINK_DOWN,
    TRANSPORT_MESSAGE,
    // Exactly once for each read, and only when nothing can write to its memory any more.
    TRANSPORT_READ_ENDED,
};

// What it points to lasts until the next call of transport_next_event.
struct transport_event {
    enum transport_event_kind kind;
    link_id link;
    kvf_status status; // of a read
    uint64_t tag;      // of a read
    const char *text;  // why a link is down; for one that is up, its lane, such as "ucx tcp/eth0"

    const void *message; // aligned to 8 bytes
    size_t message_bytes;

    // Of a link that is up.
    bool is_incoming;
    uint16_t version;    // the highest that both speak
    uint64_t node_id;    // the peer's, which is this node's own if it has reached itself
    const char *address; // the peer's own_address
};

struct transport_piece {
    uint64_t local_offset;
    uint64_t remote_offset;
    uint64_t size_bytes;
};

struct transport;

kvf_status transport_open(const struct transport_params *params, struct transport **transport);
void transport_close(struct transport *transport);

// Random, not 0, and new with each transport.
uint64_t transport_node_id(const struct transport *transport);

// own_address, with the port that the kernel chose if it was 0.
const char *transport_address(const struct transport *transport);

// Resolves the name anew each time. The link comes up or goes down within a few seconds. 0 says
// that memory was lacking.
link_id transport_connect(struct transport *transport, const char *address);

// Copies the message. A link that cannot take it, or has too much unsent, goes down.
void transport_send(struct transport *transport, link_id link, const void *message,
                    size_t message_bytes);

// After any other status than KVF_OK there is no event. A piece outside the peer's memory fails
// the read.
kvf_status transport_read(struct transport *transport, link_id link,
                          const struct transport_piece *pieces, size_t piece_count, uint64_t tag);

// Takes a link down and cancels its reads. It needs no help from the peer, which may be frozen.
void transport_drop(struct transport *transport, link_id link);

// False if there is none.
bool transport_next_event(struct transport *transport, struct transport_event *event);

#endif
