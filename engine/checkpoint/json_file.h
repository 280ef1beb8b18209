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

// Likewise, but an absent file reads as NULL.
kvf_status json_file_read_optional(const char *folder, const char *name, json_t **object);

// As json_file_read, and `text` gets what was parsed, as from read_whole_file.
kvf_status json_file_read_with_text(const char *folder, const char *name, json_t **object,
                                    struct buffer *text);

// tokenizer_config.json, with special_tokens_map.json laid over one that is too old to list its
// added tokens. NULL if there is neither. Release it whatever is returned.
kvf_status read_tokenizer_config(const char *folder, json_t **config);

#endif
