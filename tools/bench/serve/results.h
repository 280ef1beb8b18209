// Adds up the requests of a run, and prints the figures.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_RESULTS_H
#define KVFERRY_TOOLS_BENCH_SERVE_RESULTS_H

#include "tools/bench/serve/stream.h"

enum turn_group {
    ALL_TURNS,
    FIRST_TURNS,
    LATER_TURNS,
    TURN_GROUP_COUNT
};

// Failed requests are in `failed_count` and nothing else.
struct tally {
    uint64_t completed_count;
    uint64_t failed_count;
    uint64_t start_ns; // of its first request
    uint64_t end_ns;   // of its last
    uint64_t prompt_tokens;
    uint64_t output_tokens;
    uint64_t cached_tokens;
    struct buffer first_token_ms; // doubles
    struct buffer gaps_ms;
};

// Starts as {0}.
struct results {
    struct tally tallies[TURN_GROUP_COUNT];
    bool lacks_counts; // in any reply
    bool has_cached;   // in any reply: vLLM leaves out a count of 0
    json_t *failures;  // how often each message came
};

void results_add(struct results *results, uint64_t turn, const struct stream *stream,
                 uint64_t start_ns, uint64_t end_ns);
void results_add_failure(struct results *results, uint64_t turn, const char *message);

// The figures go to standard output, and the failures to standard error as well.
kvf_status results_print(struct results *results, const struct workload *workload,
                         const char *model, uint64_t concurrency, bool as_json);
void results_free(struct results *results);

#endif
