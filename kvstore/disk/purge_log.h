// A drive's second copy of its purge rules, so that damage to one file brings nothing back. A rule
// is durable here before the index has it.
#ifndef KVFERRY_KVSTORE_DISK_PURGE_LOG_H
#define KVFERRY_KVSTORE_DISK_PURGE_LOG_H

#include "kvstore/core/purge_rules.h"

// Starts as {0}.
struct purge_log {
    bool is_open;
    int fd;
    uint64_t entry_count;
};

enum purge_log_state {
    PURGE_LOG_MISSING,
    PURGE_LOG_DAMAGED, // it may lack some rule
    PURGE_LOG_WHOLE,
};

struct purge_log_contents {
    enum purge_log_state state;
    struct purge_rules rules; // all that are legible
    uint64_t entry_count;     // which is more if a target was purged again
    bool has_loose_end;       // from a crash, so it must be written anew
};

// Fills a zeroed structure. Free its rules whatever is returned.
kvf_status purge_log_read(const char *path, struct purge_log_contents *contents);

// Puts a new file in the old one's place.
kvf_status purge_log_write(const char *path, const struct purge_rules *rules);

// For appending to a whole log of that many entries, with no loose end.
kvf_status purge_log_open(struct purge_log *log, const char *path, uint64_t entry_count);

// Durable when it returns 0. Otherwise it returns an errno.
int purge_log_append(struct purge_log *log, const struct purge_rule *rules, size_t count);
void purge_log_close(struct purge_log *log);

#endif
