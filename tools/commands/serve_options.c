#include "tools/commands/serve_options.h"

#include <string.h>

#include "base/log.h"
#include "base/status.h"
#include "kvstore/config.h"
#include "transport/collectives/collective.h"

enum {
    MAX_THREADS = 1024,
    MAX_SEQUENCES = 4096,
    MAX_ROWS = 65536,
    MAX_DRAFTS = 16,
};

// The flags as they are typed.
struct words {
    const char *model;
    const char *revision;
    const char *served_name;
    const char *chat_template;
    const char *host;
    const char *api_key;
    const char *device;
    const char *dtype;
    const char *kv_dtype;
    const char *policy;
    const char *store;
    const char *log_level;
    uint64_t port;
    uint64_t rank_count;
    uint64_t rank_timeout_ms;
    uint64_t thread_count;
    uint64_t block_tokens;
    uint64_t block_count;
    uint64_t max_model_len;
    uint64_t max_sequences;
    uint64_t max_rows;
    uint64_t max_drafts;
    uint64_t steps_in_flight;
    uint64_t max_waiting;
    uint64_t max_body_bytes;
    uint64_t drain_timeout_ms;
    uint64_t store_timeout_ms;
    uint64_t handoff_timeout_ms;
    uint64_t max_recomputes;
    bool shares_gpus;
    bool no_store;
    bool always_loads;
    bool no_tokenizer;
    bool seeds_weights;
};

static const struct words defaults = {
    .host = "127.0.0.1",
    .device = "auto",
    .dtype = "auto",
    .kv_dtype = "auto",
    .policy = "priority",
    .port = 8000,
    .rank_count = 1,
    .rank_timeout_ms = 60000,
    .block_tokens = 16,
    .max_sequences = 256,
    .max_waiting = 1024,
    .max_body_bytes = 16 * MIB,
    .drain_timeout_ms = 30000,
    .store_timeout_ms = 10000,
    .handoff_timeout_ms = 30000,
    .max_recomputes = 2,
};

#define FIELD(name) offsetof(struct words, name)

const struct flag serve_flags[] = {
    {"model", OPTION_TEXT, FIELD(model), "DIR|HUB_ID", "the checkpoint (required)"},
    {"revision", OPTION_TEXT, FIELD(revision), "NAME", "a hub model's branch, tag or commit"},
    {"served-model-name", OPTION_TEXT, FIELD(served_name), "NAME",
     "its name in the API (default: as --model)"},
    {"chat-template", OPTION_TEXT, FIELD(chat_template), "FILE", "in place of the model's own"},
    {"host", OPTION_TEXT, FIELD(host), "HOST", "to listen on (default: 127.0.0.1)"},
    {"port", OPTION_COUNT, FIELD(port), "N", "0 takes a free one (default: 8000)"},
    {"api-key", OPTION_TEXT, FIELD(api_key), "KEY", "require it as a bearer token"},
    {"device", OPTION_TEXT, FIELD(device), "NAME", "auto, cpu or cuda"},
    {"dtype", OPTION_TEXT, FIELD(dtype), "NAME", "auto, bfloat16, float16 or float32"},
    {"tp", OPTION_COUNT, FIELD(rank_count), "N", "tensor-parallel ranks, a process and a GPU each"},
    {"share-gpus", OPTION_SWITCH, FIELD(shares_gpus), NULL,
     "let ranks share a GPU, which is slow: for tests"},
    {"rank-timeout-ms", OPTION_COUNT, FIELD(rank_timeout_ms), "N",
     "a rank that is frozen for this long is dead (default: 60000)"},
    {"threads", OPTION_COUNT, FIELD(thread_count), "N", "that compute on the CPU (default: all)"},
    {"block-size", OPTION_COUNT, FIELD(block_tokens), "N", "tokens in a KV block (default: 16)"},
    {"kv-blocks", OPTION_COUNT, FIELD(block_count), "N", "on the device (default: what fits)"},
    {"kv-dtype", OPTION_TEXT, FIELD(kv_dtype), "NAME", "auto, which is as --dtype, or fp8"},
    {"max-model-len", OPTION_COUNT, FIELD(max_model_len), "N",
     "tokens of a prompt and its answer (default: the model's)"},
    {"max-num-seqs", OPTION_COUNT, FIELD(max_sequences), "N", "answers at a time (default: 256)"},
    {"max-num-batched-tokens", OPTION_COUNT, FIELD(max_rows), "N",
     "in a step (default: 8192 on a GPU, 512 on the CPU)"},
    {"scheduling-policy", OPTION_TEXT, FIELD(policy), "NAME",
     "priority, or fcfs to ignore requests' priorities"},
    {"draft-tokens", OPTION_COUNT, FIELD(max_drafts), "N",
     "guess this many ahead by prompt lookup (default: 0)"},
    {"steps-in-flight", OPTION_COUNT, FIELD(steps_in_flight), "N",
     "1 or 2 (default: 2 on a GPU, 1 on the CPU)"},
    {"max-waiting", OPTION_COUNT, FIELD(max_waiting), "N",
     "answer 429 when this many wait (default: 1024)"},
    {"max-body-size", OPTION_SIZE, FIELD(max_body_bytes), "SIZE", "of a request (default: 16MiB)"},
    {"drain-timeout-ms", OPTION_COUNT, FIELD(drain_timeout_ms), "N",
     "for requests to finish when told to stop (default: 30000)"},
    {"store", OPTION_TEXT, FIELD(store), "SOCKET", "use that store in place of an embedded one"},
    {"no-store", OPTION_SWITCH, FIELD(no_store), NULL, "keep KV on the device only"},
    {"store-timeout-ms", OPTION_COUNT, FIELD(store_timeout_ms), "N",
     "compute KV that takes longer to load (default: 10000)"},
    {"always-load", OPTION_SWITCH, FIELD(always_loads), NULL,
     "even from a disk or a peer that is slower than computing"},
    {"handoff-timeout-ms", OPTION_COUNT, FIELD(handoff_timeout_ms), "N",
     "for each wait between prefill and decode (default: 30000)"},
    {"max-recomputes", OPTION_COUNT, FIELD(max_recomputes), "N",
     "lost hand-offs to prefill at a time (default: 2)"},
    {"seeded-weights", OPTION_SWITCH, FIELD(seeds_weights), NULL,
     "random weights in the config's shape, for benchmarks"},
    {"no-tokenizer", OPTION_SWITCH, FIELD(no_tokenizer), NULL, "take and give token ids only"},
    {"log-level", OPTION_TEXT, FIELD(log_level), "LEVEL", "debug, info, warning or error"},
    {0},
};

static kvf_status check_ranges(const struct words *words)
{
    TRY(check_range("port", words->port, 0, UINT16_MAX));
    TRY(check_range("tp", words->rank_count, 1, MAX_RANKS));
    TRY(check_range("rank-timeout-ms", words->rank_timeout_ms, 1, INT32_MAX));
    TRY(check_range("threads", words->thread_count, 0, MAX_THREADS));
    TRY(check_range("block-size", words->block_tokens, 1, KVF_MAX_CHUNK_TOKENS));
    TRY(check_range("kv-blocks", words->block_count, 0, INT32_MAX));
    TRY(check_range("max-model-len", words->max_model_len, 0, INT32_MAX));
    TRY(check_range("max-num-seqs", words->max_sequences, 1, MAX_SEQUENCES));
    TRY(check_range("max-num-batched-tokens", words->max_rows, 0, MAX_ROWS));
    TRY(check_range("draft-tokens", words->max_drafts, 0, MAX_DRAFTS));
    TRY(check_range("steps-in-flight", words->steps_in_flight, 0, MARK_COUNT));
    TRY(check_range("max-waiting", words->max_waiting, 1, INT32_MAX));
    TRY(check_range("max-body-size", words->max_body_bytes, 1, GIB));
    TRY(check_range("drain-timeout-ms", words->drain_timeout_ms, 0, INT32_MAX));
    TRY(check_range("store-timeout-ms", words->store_timeout_ms, 1, INT32_MAX));
    TRY(check_range("handoff-timeout-ms", words->handoff_timeout_ms, 1, INT32_MAX));
    TRY(check_range("max-recomputes", words->max_recomputes, 1, MAX_SEQUENCES));
    bool is_power = (words->block_tokens & (words->block_tokens - 1)) == 0;
    return is_power ? KVF_OK : FAIL(KVF_INVALID, "--block-size must be a power of two");
}

static kvf_status read_choices(const struct words *words, struct serve_options *options)
{
    static const char *const devices[] = {
        [DEVICE_AUTO] = "auto", [DEVICE_CPU] = "cpu", [DEVICE_CUDA] = "cuda"};
    struct engine_params *engine = &options->engine;
    while (strcmp(words->device, devices[engine->device]) != 0) {
        if (++engine->device == COUNT_OF(devices)) {
            return FAIL(KVF_INVALID, "--device is '%s', not auto, cpu or cuda", words->device);
        }
    }
    if (dtype_from_name(words->dtype, &options->dtype)) {
        engine->dtype = &options->dtype;
    } else if (strcmp(words->dtype, "auto") != 0) {
        return FAIL(KVF_INVALID, "--dtype is '%s', not auto, bfloat16, float16 or float32",
                    words->dtype);
    }
    engine->has_fp8_kv =
        strcmp(words->kv_dtype, "fp8") == 0 || strcmp(words->kv_dtype, "fp8_e4m3") == 0;
    if (!engine->has_fp8_kv && strcmp(words->kv_dtype, "auto") != 0) {
        return FAIL(KVF_INVALID, "--kv-dtype is '%s', not auto or fp8", words->kv_dtype);
    }
    engine->ignores_priority = strcmp(words->policy, "fcfs") == 0;
    if (!engine->ignores_priority && strcmp(words->policy, "priority") != 0) {
        return FAIL(KVF_INVALID, "--scheduling-policy is '%s', not priority or fcfs",
                    words->policy);
    }
    return KVF_OK;
}

// The embedded store reads its flags again, but only once the model has loaded.
static kvf_status choose_store(const struct words *words, struct serve_options *options)
{
    const char *const *store_words = options->store_words.data;
    if (words->no_store || words->store) {
        const char *other = words->no_store && words->store ? "--store" : store_words[0];
        options->engine.socket_path = words->store;
        return other ? FAIL(KVF_INVALID, "%s cannot go with %s", other,
                            words->no_store ? "--no-store" : "--store: give it to that store")
                     : KVF_OK;
    }
    struct store_config config = {0};
    kvf_status status = options_parse(store_flags, store_words, &config, NULL);
    options->engine.socket_path = config.socket_path;
    options->engine.store_flags = store_words;
    store_config_free(&config);
    TRY(status);
    status = store_config_read(store_words, "unused", &config);
    store_config_free(&config);
    return status;
}

static void fill(const struct words *words, struct serve_options *options)
{
    const char *name = words->served_name ? words->served_name : words->model;
    options->address = listen_address(words->host, (uint16_t)words->port);
    options->model = words->model;
    options->revision = words->revision;
    options->chat_template = words->chat_template;
    options->no_tokenizer = words->no_tokenizer;
    options->engine = (struct engine_params){
        .name = name,
        .seeds_weights = words->seeds_weights,
        .rank_count = (uint32_t)words->rank_count,
        .rank_timeout_ms = (uint32_t)words->rank_timeout_ms,
        .shares_gpus = words->shares_gpus,
        .thread_count = (uint32_t)words->thread_count,
        .block_tokens = (uint32_t)words->block_tokens,
        .block_count = (uint32_t)words->block_count,
        .max_model_len = (uint32_t)words->max_model_len,
        .max_sequences = (uint32_t)words->max_sequences,
        .max_rows = (uint32_t)words->max_rows,
        .max_drafts = (uint32_t)words->max_drafts,
        .steps_in_flight = (uint32_t)words->steps_in_flight,
        .store_timeout_ms = (uint32_t)words->store_timeout_ms,
        .always_loads = words->always_loads,
        .handoff_timeout_ms = (uint32_t)words->handoff_timeout_ms,
        .max_recomputes = (uint32_t)words->max_recomputes,
    };
    options->api = (struct api_params){
        .address = options->address.text,
        .model_name = name,
        .api_key = words->api_key,
        .max_body_bytes = words->max_body_bytes,
        .max_waiting = (uint32_t)words->max_waiting,
        .drain_timeout_ms = (uint32_t)words->drain_timeout_ms,
    };
}

kvf_status serve_options_read(const char *const *arguments, struct serve_options *options)
{
    *options = (struct serve_options){0};
    struct words words = defaults;
    struct buffer own_words = {0};
    kvf_status status =
        options_split(serve_flags, store_flags, arguments, &own_words, &options->store_words);
    status = status == KVF_OK ? options_parse(serve_flags, own_words.data, &words, NULL) : status;
    buffer_free(&own_words);
    TRY(status);
    TRY(words.model ? KVF_OK : FAIL(KVF_INVALID, "--model is required: a folder or a hub id"));
    TRY(words.log_level ? log_set_level(words.log_level) : KVF_OK);
    TRY(check_ranges(&words));
    fill(&words, options);
    TRY(read_choices(&words, options));
    return choose_store(&words, options);
}
