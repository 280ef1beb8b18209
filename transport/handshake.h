// The cluster key, and how two nodes prove it and agree on versions. It touches no socket.
#ifndef KVFERRY_TRANSPORT_HANDSHAKE_H
#define KVFERRY_TRANSPORT_HANDSHAKE_H

#include "transport/protocol.h"

enum {
    MIN_KEY_BYTES = 32
};

// Starts as {0}, which is no key: proofs are then made with a key of zeros.
struct cluster_keys {
    kvf_digest items[MAX_KEYS]; // the SHA-256 of each line
    size_t count;
};

// A failure leaves `keys` as they were.
kvf_status keys_read(const char *path, struct cluster_keys *keys);

struct handshake {
    bool is_caller;
    struct hello ours;
    struct hello theirs;
    struct proof their_proof;
};

kvf_status fill_randomly(void *bytes, size_t size_bytes);

kvf_status handshake_check_hello(const struct handshake *handshake);
kvf_status handshake_prove(const struct handshake *handshake, const struct cluster_keys *keys,
                           struct proof *proof);
kvf_status handshake_check_proof(const struct handshake *handshake,
                                 const struct cluster_keys *keys);

// Once the proof has shown that their hello is theirs. `version` is that of the owner's messages.
kvf_status handshake_agree(const struct handshake *handshake, uint16_t *version);

#endif
