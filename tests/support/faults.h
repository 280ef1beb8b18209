// Faults for faulty_kvferry, which maps this structure from the file $KVFERRY_TEST_FAULTS.
// Those of disks act on pread and pwrite, so the store needs --no-io-uring.
#ifndef KVFERRY_TESTS_SUPPORT_FAULTS_H
#define KVFERRY_TESTS_SUPPORT_FAULTS_H

#include <stdatomic.h>

struct faults {
    char only_path[256];    // if not empty, other drives are sound; set it before the rest
    atomic_int write_error; // an errno
    atomic_int read_error;
    atomic_int sync_error;
    atomic_int failing_writes; // how many more get write_error
    atomic_bool short_writes;  // each write takes one page at most
    atomic_bool stall_writes;  // until this is cleared
    atomic_bool stall_reads;
    atomic_bool stall_peer_reads; // until the store next wakes without it, or their link is dropped
    atomic_int stalled_count;     // calls that are waiting now
};

#endif
