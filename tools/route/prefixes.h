// What a request starts with, as a chain of hashes. Requests whose nth hashes are equal agree in
// everything up to there, so they can share that much KV. Any thread may call these.
#ifndef KVFERRY_TOOLS_ROUTE_PREFIXES_H
#define KVFERRY_TOOLS_ROUTE_PREFIXES_H

#include <jansson.h>

#include "base/buffer.h"

enum {
    PREFIX_BLOCK_BYTES = 128, // of text; a token id counts as four
    PREFIX_BLOCK_TOKENS = PREFIX_BLOCK_BYTES / 4,
    MAX_PREFIXES = 16384 // what lies beyond them does not steer a request
};

// Appends a uint64_t to `hashes` for each block of the prompt or of a message's text, and for the
// end of each. What it cannot read gives none: whether that is valid is for a replica to say.
void prefixes_read(const json_t *request, struct buffer *hashes);

#endif
