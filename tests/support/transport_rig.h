// A transport in the test's process, and peers in processes of their own.
#ifndef KVFERRY_TESTS_SUPPORT_TRANSPORT_RIG_H
#define KVFERRY_TESTS_SUPPORT_TRANSPORT_RIG_H

#include "base/address.h"
#include "tests/support/harness.h"
#include "transport/transport.h"

#define NODE_MEMORY_BYTES (8 * MIB)
#define BLANK 0xEE

// Its memory is `rig.pattern`, and it echoes every message.
struct peer {
    pid_t pid;
    int fd;
    struct address_text address;
};

struct transport_rig {
    struct transport_params params; // what every node of a test starts from
    struct transport *own;
    uint8_t *memory; // ours
    uint8_t *pattern;
    struct path directory;
    struct peer peers[3];
};

extern struct transport_rig rig;

// Once, before any test.
void rig_load(void);

// `*state` is the test's transport_params.
int rig_set_up(void **state);
int rig_tear_down(void **state);

// Before `open_own`, while the process has one thread. The peer waits for `peer_open`. It is forked
// with the back end loaded, which saves it the time; if that is not built, the test is skipped.
struct peer *peer_fork(void);

// What `params` points to must have been there at the fork. With `callee` it reads from that
// address for ever, and says so with a message after its first read.
void peer_open(struct peer *peer, struct transport_params params, const char *callee);
struct peer *peer_start(struct transport_params params);
void peer_signal(struct peer *peer, int signal_number);

void open_own(struct transport_params params);

// A link of 0 is any.
struct transport_event expect_event(enum transport_event_kind kind, link_id link);
link_id link_up(const char *address);
void expect_refusal(const char *address, const char *words);
void expect_echo(link_id link);

// Reads the pieces, and holds them against the pattern.
void expect_read(link_id link, const struct transport_piece *pieces, size_t count);
bool is_blank(uint64_t offset, uint64_t size_bytes);

// Returns its path, which lasts for the test.
const char *write_key_file(const char *name, const char *text);

#endif
