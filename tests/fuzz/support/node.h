// A real store with a tiny RAM tier, and clients that reach it through real connections, all on
// the caller's thread. One at a time.
#ifndef KVFERRY_TESTS_FUZZ_SUPPORT_NODE_H
#define KVFERRY_TESTS_FUZZ_SUPPORT_NODE_H

#include "kvstore/core/store.h"
#include "tests/fuzz/support/script.h"

enum node_action {
    CLIENT_SENDS,       // a message
    OTHER_CLIENT_SENDS, // likewise
    CLIENT_SENDS_BYTES, // with no frame put around them
    CLIENT_RECONNECTS,  // the one of the cue's id
    TIME_PASSES,        // the square of the cue's id, in tens of milliseconds
    NODE_ACTIONS
};

// The flags that every such store has. Add to them, and pass them on.
struct store_config node_config(void);
struct store *node_open(const struct store_config *config);
void node_act(struct cue cue, struct input body);

// Lets the store do all that it can, and checks what it has told its clients.
void node_settle(void);

// Checks that the clients leave nothing behind. True if nobody was expelled or refused, and some
// fetch was granted.
bool node_close(void);

// Appends a frame.
void frame_step(struct buffer *frames, struct cue cue, uint64_t id, struct input body);

// Steps for seeds: the greeting of a client, and a chunk that the first stores.
void add_hello(struct buffer *script, enum node_action client);
void add_store(struct buffer *script, uint8_t chunk, uint64_t shard_bytes);

#endif
