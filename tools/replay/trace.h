// A trace of requests in Mooncake's format: a line of JSON for each, with its `input_length` in
// tokens and `hash_ids`, a number for each block of its prompt.
#ifndef KVFERRY_TOOLS_REPLAY_TRACE_H
#define KVFERRY_TOOLS_REPLAY_TRACE_H

#include "base/buffer.h"
#include "kvferry.h"

enum {
    TRACE_BLOCK_TOKENS = 512 // as Mooncake's have it
};

// Blocks are numbered from 1. Two are the same if their ids and all those before them are.
struct trace {
    uint64_t block_tokens;
    uint64_t token_count;
    uint32_t block_count;
    uint32_t longest_count; // of blocks in a request
    struct buffer blocks;   // uint32_t: the whole blocks of every request, one after another
    struct buffer ends;     // size_t: where in those each request ends
};

// Free the trace whatever is returned.
kvf_status trace_read(const char *path, uint64_t block_tokens, struct trace *trace);
void trace_free(struct trace *trace);

struct trace_request {
    const uint32_t *blocks;
    uint32_t count;
};

size_t trace_request_count(const struct trace *trace);
struct trace_request trace_request(const struct trace *trace, size_t index);

// Of all input tokens.
double trace_hit_rate(const struct trace *trace, uint64_t hit_blocks);

#endif
