// The JSON files of a checkpoint folder.
#ifndef KVFERRY_ENGINE_CHECKPOINT_JSON_FILE_H
#define KVFERRY_ENGINE_CHECKPOINT_JSON_FILE_H

#include <jansson.h>

#include "base/buffer.h"
#include "kvferry.h"

// Reads a whole file, without its byte order mark and with a NUL behind it. KVF_MISS says that
// there is none. Free `text` whatever is returned.
kvf_status read_whole_file(const char *path, struct buffer *text);

// Reads an object from `name` in `folder`. KVF_MISS says that there is no such file.
kvf_status json_file_read(const char *folder, const char *name, json_t **object);

// Also gives what was parsed, as read_whole_file does.
kvf_status json_file_read_with_text(const char *folder, const char *name, json_t **object,
                                    struct buffer *text);

#endif
