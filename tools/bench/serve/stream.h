// Reads the server-sent events of one completion, and notes when its tokens came.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_STREAM_H
#define KVFERRY_TOOLS_BENCH_SERVE_STREAM_H

#include "tools/bench/serve/workload.h"

struct usage {
    uint64_t prompt_tokens;
    uint64_t output_tokens;
    uint64_t cached_tokens;
    bool has_counts;
    bool has_cached;
};

// Starts as zeros, but for `uses_token_ids`.
struct stream {
    bool uses_token_ids;
    struct buffer unread;    // the start of a line
    struct buffer answer;    // encoded as a prompt is
    struct buffer gaps_ms;   // a double for each token after the first
    uint64_t first_token_ns; // 0 until there is one
    uint64_t last_token_ns;
    uint64_t finish_ns; // 0 until the server says that the answer is whole
    struct usage usage;
};

// Takes bytes that arrived at `now_ns`.
kvf_status stream_read(struct stream *stream, const char *bytes, size_t size, uint64_t now_ns);

// After the last byte: whether it was a whole answer.
kvf_status stream_end(struct stream *stream, uint64_t now_ns);
void stream_free(struct stream *stream);

// The error for a reply with another HTTP status than 200, in the server's words.
kvf_status explain_http_error(long code, const struct buffer *body);

#endif
