// A drive's directory: its lock, its format version and its data file.
#ifndef KVFERRY_KVSTORE_DISK_DIRECTORY_H
#define KVFERRY_KVSTORE_DISK_DIRECTORY_H

#include "base/files.h"

enum {
    DISK_FORMAT_VERSION = 1
};

enum directory_state {
    DIRECTORY_NEW,
    DIRECTORY_CURRENT,
    DIRECTORY_FOREIGN, // another format version, or someone else's files under our names
};

struct directory {
    struct path path;
    char label[PATH_MAX]; // the path as valid UTF-8, for reports
    int fd;               // holds the lock
    int data_fd;
    enum directory_state state;
    uint64_t data_bytes;
    uint64_t index_bytes; // the index's share of the drive's budget
    bool has_direct_io;
    bool lost_data; // the data file was made anew beside an old index
};

// Locks an existing directory and reads its version; it changes nothing. For a foreign one it
// succeeds, and kvf_last_error says what was found. Close the directory whatever is returned.
kvf_status directory_claim(struct directory *directory, const char *path);

// Empties a foreign directory, and sizes the files to fit `budget_bytes` together.
kvf_status directory_prepare(struct directory *directory, uint64_t budget_bytes);

// For reading only, as it is.
kvf_status directory_open_data(struct directory *directory);

struct path directory_index_path(const struct directory *directory);
struct path directory_purge_log_path(const struct directory *directory);

// False once someone has deleted the files.
bool directory_is_intact(const struct directory *directory);
void directory_close(struct directory *directory);

#endif
