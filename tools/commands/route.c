#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "tools/commands.h"
#include "tools/commands/flags.h"
#include "tools/route/fleet.h"
#include "tools/route/router.h"

#define NO_PORT UINT64_MAX

// The flags as they are typed.
struct words {
    const char *replicas;
    const char *prefill;
    const char *decode;
    const char *host;
    const char *log_level;
    uint64_t port;
    struct router_params params; // but for the address and the origins
};

static const struct words defaults = {
    .host = "127.0.0.1",
    .port = NO_PORT,
    .params.min_prefill_tokens = 256,
    .params.retry_count = 3,
    .params.replica_timeout_ms = 600000,
    .params.health_interval_ms = 2000,
    .params.health_timeout_ms = 5000,
    .params.dns_interval_ms = 5000,
    .params.drain_timeout_ms = 30000,
    .params.max_body_bytes = 16 * MIB,
    .params.prefix_memory_bytes = 64 * MIB,
};

#define FIELD(name) offsetof(struct words, name)

static const struct flag flags[] = {
    {"replicas", OPTION_TEXT, FIELD(replicas), "URL,...", "each as http://HOST:PORT"},
    {"prefill", OPTION_TEXT, FIELD(prefill), "URL,...", "in their place: replicas that prefill"},
    {"decode", OPTION_TEXT, FIELD(decode), "URL,...", "and replicas that decode"},
    {"min-prefill-tokens", OPTION_COUNT, FIELD(params.min_prefill_tokens), "N",
     "fewer new ones go straight to a decode (default: 256)"},
    {"port", OPTION_COUNT, FIELD(port), "N", "0 takes a free one (required)"},
    {"host", OPTION_TEXT, FIELD(host), "HOST", "to listen on (default: 127.0.0.1)"},
    {"retries", OPTION_COUNT, FIELD(params.retry_count), "N",
     "further replicas to try for a request (default: 3)"},
    {"replica-timeout-ms", OPTION_COUNT, FIELD(params.replica_timeout_ms), "N",
     "give up an answer that is silent this long (default: 600000)"},
    {"health-interval-ms", OPTION_COUNT, FIELD(params.health_interval_ms), "N",
     "between checks of a replica (default: 2000)"},
    {"health-timeout-ms", OPTION_COUNT, FIELD(params.health_timeout_ms), "N",
     "for a replica to answer one (default: 5000)"},
    {"dns-interval-ms", OPTION_COUNT, FIELD(params.dns_interval_ms), "N",
     "between lookups of a name (default: 5000)"},
    {"prefix-memory", OPTION_SIZE, FIELD(params.prefix_memory_bytes), "SIZE",
     "for remembering where prefixes went (default: 64MiB)"},
    {"max-body-size", OPTION_SIZE, FIELD(params.max_body_bytes), "SIZE",
     "of a request (default: 16MiB)"},
    {"drain-timeout-ms", OPTION_COUNT, FIELD(params.drain_timeout_ms), "N",
     "for requests to finish when told to stop (default: 30000)"},
    {"log-level", OPTION_TEXT, FIELD(log_level), "LEVEL", "debug, info, warning or error"},
    {0},
};

static kvf_status check_words(const struct words *words)
{
    if (words->replicas ? words->prefill || words->decode : !words->prefill || !words->decode) {
        return FAIL(
            KVF_INVALID,
            "either --replicas is required, or --prefill and --decode: http://HOST:PORT,...");
    }
    if (words->port == NO_PORT) {
        return FAIL(KVF_INVALID, "--port is required");
    }
    const struct router_params *params = &words->params;
    TRY(check_range("port", words->port, 0, UINT16_MAX));
    TRY(check_range("min-prefill-tokens", params->min_prefill_tokens, 1, INT32_MAX));
    TRY(check_range("retries", params->retry_count, 0, MAX_RETRIES));
    TRY(check_range("replica-timeout-ms", params->replica_timeout_ms, 1, INT32_MAX));
    TRY(check_range("health-interval-ms", params->health_interval_ms, 1, INT32_MAX));
    TRY(check_range("health-timeout-ms", params->health_timeout_ms, 1, INT32_MAX));
    TRY(check_range("dns-interval-ms", params->dns_interval_ms, 1, INT32_MAX));
    TRY(check_range("drain-timeout-ms", params->drain_timeout_ms, 0, INT32_MAX));
    TRY(check_range("prefix-memory", params->prefix_memory_bytes, KIB, 16 * GIB));
    return check_range("max-body-size", params->max_body_bytes, 1, GIB);
}

static kvf_status read_urls(const char *flag, const char *urls, struct buffer *origins)
{
    kvf_status status = urls ? origins_read(urls, origins) : KVF_OK;
    return status == KVF_OK ? KVF_OK : FAIL(status, "--%s: %s", flag, kvf_last_error());
}

static kvf_status serve(struct words *words)
{
    struct router_params *params = &words->params;
    TRY(read_urls("replicas", words->replicas, &params->replicas));
    TRY(read_urls("decode", words->decode, &params->replicas));
    TRY(read_urls("prefill", words->prefill, &params->prefillers));
    prepare_to_serve();
    return router_serve(params);
}

static kvf_status run_route(const char *const *arguments)
{
    struct words words = defaults;
    TRY(options_parse(flags, arguments, &words, NULL));
    TRY(check_words(&words));
    TRY(words.log_level ? log_set_level(words.log_level) : KVF_OK);
    struct listen_address address = listen_address(words.host, (uint16_t)words.port);
    words.params.address = address.text;
    kvf_status status = serve(&words);
    buffer_free(&words.params.prefillers);
    buffer_free(&words.params.replicas);
    return status;
}

const struct command route_command = {
    "route",
    "--port N (--replicas URL,... | --prefill URL,... --decode URL,...) [FLAGS]",
    "Spread OpenAI requests over replicas, by prefix and load",
    flags,
    "A name with several addresses is several replicas.\n",
    run_route,
};
