// Verifies a drive's directory while no store uses it.
#ifndef KVFERRY_KVSTORE_DISK_CHECK_H
#define KVFERRY_KVSTORE_DISK_CHECK_H

#include "kvferry.h"

struct check_report {
    uint64_t total_records;
    uint64_t checked_records;
    uint64_t damaged_records;
    uint64_t checked_shards;
    uint64_t checked_bytes;
};

struct check_options {
    bool repair; // remove the damaged records, and rebuild a damaged index; or change nothing
    void *context;
    void (*progress)(void *context, const struct check_report *report);

    // `key` is NULL if the record itself is damaged.
    void (*damage)(void *context, uint64_t file_offset, const kvf_digest *key, const char *what);
};

// A damaged run is no failure: the report counts it. A damaged index or purge log is KVF_CORRUPT.
kvf_status check_directory(const char *path, const struct check_options *options,
                           struct check_report *report);

#endif
