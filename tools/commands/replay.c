#include <errno.h>
#include <inttypes.h>

#include "base/status.h"
#include "tools/commands.h"
#include "tools/commands/flags.h"
#include "tools/replay/caches.h"
#include "tools/replay/curve.h"

#define SWEEP UINT64_MAX

enum {
    FIRST_CAPACITY = 125,
    MAX_BLOCK_TOKENS = 1 << 16,
};

struct replay_flags {
    uint64_t capacity;
    uint64_t block_tokens;
    uint64_t token_bytes;
    const char *svg_path;
    bool wants_json;
};

#define FIELD(name) offsetof(struct replay_flags, name)

static const struct flag flags[] = {
    {"replay/capacity-blocks", OPTION_COUNT, FIELD(capacity), "N",
     "the size of the cache (default: sizes up to all of the trace)"},
    {"replay/block-tokens", OPTION_COUNT, FIELD(block_tokens), "N",
     "tokens behind each of the hash_ids (default: 512)"},
    {"replay/token-size", OPTION_SIZE, FIELD(token_bytes), "SIZE",
     "a token's KV, to show sizes in bytes; 128KiB for Llama-3.1-8B"},
    {"replay/svg", OPTION_TEXT, FIELD(svg_path), "FILE", "draw the curve there too"},
    {"json", OPTION_SWITCH, FIELD(wants_json), NULL, "print one JSON object"},
    {0},
};

static kvf_status add_point(const struct trace *trace, uint64_t capacity, struct curve *curve)
{
    uint64_t hit_counts[POLICIES] = {0};
    TRY(replay_online(trace, capacity, true, &hit_counts[POLICY_DEFAULT]));
    TRY(replay_online(trace, capacity, false, &hit_counts[POLICY_LRU]));
    TRY(replay_optimal(trace, capacity, &hit_counts[POLICY_OPTIMAL]));
    struct point *point = &curve->points[curve->count++];
    point->capacity = capacity;
    for (size_t i = 0; i < POLICIES; i++) {
        point->rates[i] = trace_hit_rate(trace, hit_counts[i]);
    }
    return KVF_OK;
}

static kvf_status sweep(const struct trace *trace, struct curve *curve)
{
    uint64_t capacity = FIRST_CAPACITY;
    for (; capacity < trace->block_count; capacity *= 2) {
        TRY(add_point(trace, capacity, curve));
    }
    return add_point(trace, capacity, curve);
}

static void print_rates(const struct point *point)
{
    printf("\"token_hit_rate\": {");
    for (size_t i = 0; i < POLICIES; i++) {
        printf("%s\"%s\": %.6f", i > 0 ? ", " : "", policy_names[i], point->rates[i]);
    }
    printf("}");
}

static void print_json(const struct curve *curve, bool is_sweep)
{
    printf("%s", is_sweep ? "{\"curve\": [" : "");
    for (size_t i = 0; i < curve->count; i++) {
        printf("%s{", i > 0 ? ", " : "");
        if (is_sweep) {
            printf("\"capacity_blocks\": %" PRIu64 ", ", curve->points[i].capacity);
        }
        print_rates(&curve->points[i]);
        printf("}");
    }
    printf("%s\n", is_sweep ? "]}" : "");
}

static kvf_status write_svg(const struct curve *curve, const char *path)
{
    FILE *file = fopen(path, "we");
    if (file) {
        curve_print_svg(curve, file);
    }
    return file && fclose(file) == 0
               ? KVF_OK
               : FAIL(KVF_IO_ERROR, "cannot write %s: %s", path, error_text(errno));
}

static kvf_status report(const struct trace *trace, const struct replay_flags *values)
{
    struct curve curve = {.block_tokens = trace->block_tokens, .token_bytes = values->token_bytes};
    bool is_sweep = values->capacity == SWEEP;
    TRY(is_sweep ? sweep(trace, &curve) : add_point(trace, values->capacity, &curve));
    if (values->wants_json) {
        print_json(&curve, is_sweep);
    } else {
        printf("%zu requests, %" PRIu64
               " tokens, %u distinct blocks. The share of tokens that hit:\n\n",
               trace_request_count(trace), trace->token_count, trace->block_count);
        curve_print(&curve, stdout);
    }
    return values->svg_path ? write_svg(&curve, values->svg_path) : KVF_OK;
}

static kvf_status check(const struct replay_flags *values, const struct text_list *operands)
{
    if (operands->count != 1) {
        return FAIL(KVF_INVALID, "name one trace to replay");
    }
    if (values->capacity != SWEEP) {
        TRY(check_range("capacity-blocks", values->capacity, 1, UINT32_MAX));
    }
    TRY(check_range("block-tokens", values->block_tokens, 1, MAX_BLOCK_TOKENS));
    if (values->svg_path && values->capacity != SWEEP) {
        return FAIL(KVF_INVALID, "--svg draws a curve, so leave out --capacity-blocks");
    }
    return KVF_OK;
}

static kvf_status run_replay(const char *const *arguments)
{
    struct replay_flags values = {.capacity = SWEEP, .block_tokens = TRACE_BLOCK_TOKENS};
    struct text_list operands = {0};
    TRY(options_parse(flags, arguments, &values, &operands));
    TRY(check(&values, &operands));
    struct trace trace;
    kvf_status status = trace_read(operands.items[0], values.block_tokens, &trace);
    status = status == KVF_OK ? report(&trace, &values) : status;
    trace_free(&trace);
    return status;
}

const struct command replay_command = {
    "replay",
    "TRACE [--capacity-blocks N] [--json] [--svg FILE]",
    "Show what share of a trace of requests would hit in a cache of each size",
    flags,
    "Each line of the trace is a JSON object with input_length and hash_ids, as in Mooncake's.\n",
    run_replay,
};
