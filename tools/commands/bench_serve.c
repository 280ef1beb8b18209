// `kvferry bench serve`: a load with reusable prefixes, on any OpenAI-compatible server.
#include <inttypes.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/status.h"
#include "tools/bench/serve/load.h"
#include "tools/commands.h"
#include "tools/commands/flags.h"

#define NOT_GIVEN UINT64_MAX
#define FIELD(name) offsetof(struct options, name)

enum {
    DEFAULT_CONVERSATIONS = 32,
    DEFAULT_TURNS = 5,
    MAX_COUNT = 10 * 1000 * 1000,
    MAX_CONCURRENCY = 1000, // within the usual limit on open files
    MAX_TIMEOUT_S = 24 * 60 * 60,
    PROMPT_BYTES_PER_TOKEN = 8, // about, as JSON
};

struct options {
    const char *url;
    const char *model;
    const char *api_key;
    uint64_t document_count;
    uint64_t question_count;
    uint64_t concurrency;
    uint64_t timeout_s;
    bool json;
    struct workload workload;
};

static const struct flag flags[] = {
    {"bench/url", OPTION_TEXT, FIELD(url), "URL", "of the server, with or without /v1"},
    {"bench/model", OPTION_TEXT, FIELD(model), "NAME", "(default: the first in /v1/models)"},
    {"bench/api-key", OPTION_TEXT, FIELD(api_key), "KEY", "sent as a bearer token"},
    {"bench/conversations", OPTION_COUNT, FIELD(workload.conversation_count), "N", "(default: 32)"},
    {"bench/turns", OPTION_COUNT, FIELD(workload.turn_count), "N",
     "in each conversation; 1 reuses nothing (default: 5)"},
    {"bench/documents", OPTION_COUNT, FIELD(document_count), "N",
     "ask about documents in place of conversing (default: 32)"},
    {"bench/questions", OPTION_COUNT, FIELD(question_count), "N",
     "about each document (default: 5)"},
    {"bench/context-tokens", OPTION_COUNT, FIELD(workload.context_tokens), "N",
     "in a conversation's first prompt, or a document (default: 8000)"},
    {"bench/input-tokens", OPTION_COUNT, FIELD(workload.input_tokens), "N",
     "new in each later turn, or in a question (default: 100)"},
    {"bench/output-tokens", OPTION_COUNT, FIELD(workload.output_tokens), "N",
     "in each answer (default: 50)"},
    {"bench/concurrency", OPTION_COUNT, FIELD(concurrency), "N", "requests at a time (default: 8)"},
    {"bench/seed", OPTION_COUNT, FIELD(workload.seed), "N",
     "of the prompts (default: a new one for each run)"},
    {"bench/token-ids", OPTION_SWITCH, FIELD(workload.uses_token_ids), NULL,
     "send exact token ids, not text; needs return_token_ids"},
    {"bench/vocabulary-size", OPTION_COUNT, FIELD(workload.vocabulary_size), "N",
     "those ids are below this (default: 32000)"},
    {"bench/allow-eos", OPTION_SWITCH, FIELD(workload.allows_eos), NULL,
     "do not send ignore_eos, so answers may end early"},
    {"bench/timeout", OPTION_COUNT, FIELD(timeout_s), "SECONDS", "for a request (default: 600)"},
    {"json", OPTION_SWITCH, FIELD(json), NULL, "print the figures as JSON"},
    {0},
};

static uint64_t given_or(uint64_t value, uint64_t otherwise)
{
    return value == NOT_GIVEN ? otherwise : value;
}

static kvf_status choose_workload(struct options *options)
{
    struct workload *workload = &options->workload;
    workload->has_documents =
        options->document_count != NOT_GIVEN || options->question_count != NOT_GIVEN;
    if (workload->has_documents) {
        if (workload->conversation_count != NOT_GIVEN || workload->turn_count != NOT_GIVEN) {
            return FAIL(KVF_INVALID,
                        "--documents and --questions do not go with --conversations or --turns");
        }
        workload->conversation_count = options->document_count;
        workload->turn_count = options->question_count;
    }
    workload->conversation_count = given_or(workload->conversation_count, DEFAULT_CONVERSATIONS);
    workload->turn_count = given_or(workload->turn_count, DEFAULT_TURNS);
    return KVF_OK;
}

static kvf_status check_options(const struct options *options)
{
    const struct workload *workload = &options->workload;
    bool has_documents = workload->has_documents;
    if (!options->url) {
        return FAIL(KVF_INVALID, "name the server, such as --url http://127.0.0.1:8000");
    }
    TRY(check_range(has_documents ? "documents" : "conversations", workload->conversation_count, 1,
                    MAX_COUNT));
    TRY(check_range(has_documents ? "questions" : "turns", workload->turn_count, 1, MAX_COUNT));
    TRY(check_range("context-tokens", workload->context_tokens, 1, MAX_COUNT));
    TRY(check_range("input-tokens", workload->input_tokens, 1, MAX_COUNT));
    TRY(check_range("output-tokens", workload->output_tokens, 1, MAX_COUNT));
    TRY(check_range("vocabulary-size", workload->vocabulary_size, 1, INT32_MAX));
    TRY(check_range("concurrency", options->concurrency, 1, MAX_CONCURRENCY));
    TRY(check_range("timeout", options->timeout_s, 1, MAX_TIMEOUT_S));
    TRY(check_range("seed", workload->seed, 0, INT64_MAX));
    uint64_t token_count = workload->conversation_count * workload->context_tokens;
    if (token_count * PROMPT_BYTES_PER_TOKEN > machine_memory_bytes()) {
        return FAIL(KVF_INVALID, "%" PRIu64 " tokens of prompts do not fit in memory", token_count);
    }
    return KVF_OK;
}

static kvf_status check_failures(const struct results *results, const struct workload *workload)
{
    const struct tally *tally = &results->tallies[ALL_TURNS];
    uint64_t planned_count = workload->conversation_count * workload->turn_count;
    if (tally->failed_count > 0) {
        return FAIL(KVF_IO_ERROR,
                    "%" PRIu64 " of %" PRIu64 " requests failed, and %" PRIu64
                    " that would have followed them were not sent",
                    tally->failed_count, planned_count,
                    planned_count - tally->failed_count - tally->completed_count);
    }
    return KVF_OK;
}

static kvf_status measure(const struct options *options, const struct endpoint *endpoint)
{
    const struct workload *workload = &options->workload;
    uint64_t concurrency = MIN(options->concurrency, workload->conversation_count);
    struct results results = {0};
    kvf_status status = load_run(endpoint, workload, concurrency, &results);
    if (status == KVF_OK) {
        status =
            results_print(&results, workload, endpoint->model.text, concurrency, options->json);
    }
    status = status == KVF_OK ? check_failures(&results, workload) : status;
    results_free(&results);
    return status;
}

static kvf_status run_bench_serve(const char *const *arguments)
{
    struct options options = {.document_count = NOT_GIVEN,
                              .question_count = NOT_GIVEN,
                              .concurrency = 8,
                              .timeout_s = 600,
                              .workload = {.conversation_count = NOT_GIVEN,
                                           .turn_count = NOT_GIVEN,
                                           .context_tokens = 8000,
                                           .input_tokens = 100,
                                           .output_tokens = 50,
                                           .seed = (uint32_t)clock_wall_us(),
                                           .vocabulary_size = 32000}};
    TRY(options_parse(flags, arguments, &options, NULL));
    TRY(choose_workload(&options));
    TRY(check_options(&options));
    struct endpoint endpoint;
    kvf_status status =
        endpoint_open(&endpoint, options.url, options.api_key, options.model, options.timeout_s);
    status = status == KVF_OK ? measure(&options, &endpoint) : status;
    endpoint_close(&endpoint);
    return status;
}

const struct command bench_serve_command = {
    "bench serve",
    "--url URL [FLAGS]",
    "Measure an OpenAI-compatible server under a load whose prefixes can be reused",
    flags,
    "Conversations take their turns in rotation. Each prompt is the last one, its answer, and new\n"
    "input. In text a common word stands for a token; the counts that are reported are the "
    "server's.\n",
    run_bench_serve,
};
