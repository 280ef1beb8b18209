// A real store behind a socket in the scratch folder, on a thread of its own, whose replies to its
// one client are changed on the way.
#ifndef KVFERRY_TESTS_FUZZ_SUPPORT_TAMPERING_STORE_H
#define KVFERRY_TESTS_FUZZ_SUPPORT_TAMPERING_STORE_H

#include "tests/fuzz/support/script.h"

#define TAMPERING_SOCKET "socket"

// A cue's id is the number of a reply, and its type a place in it, in units of 2 bytes.
enum tampering {
    OVERWRITE_FRAME,
    OVERWRITE_BODY,
    REPLACE_END, // of the body, from that place on
    REPEAT,
    TAMPERINGS
};

// It hangs up when a client that has had a changed reply falls silent, so no deadline is awaited.
void tampering_store_start(struct input script);

// After the client has closed.
void tampering_store_stop(void);

#endif
