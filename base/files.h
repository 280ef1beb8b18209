// Small files and folders.
#ifndef KVFERRY_BASE_FILES_H
#define KVFERRY_BASE_FILES_H

#include <limits.h>

#include "base/util.h"
#include "kvferry.h"

struct path {
    char text[PATH_MAX];
};

// A path that does not fit becomes "", which no call accepts.
PRINTF_LIKE(1) struct path path_format(const char *format, ...);

// The folder that holds `path`.
struct path path_parent(const char *path);

// As `mkdir -p`. The last folder is for its owner only.
kvf_status make_directories(const char *path);

// Reads the start of a file as text. On failure errno says why.
bool read_text_file(const char *path, char *text, size_t text_bytes);

// Durable when they return; a reader sees all of the new file or none.
kvf_status write_whole_file(const char *path, const void *bytes, size_t size_bytes);
kvf_status write_text_file(const char *path, const char *text);

// As `rm -rf`.
void remove_tree(const char *path);

#endif
