#include "tools/route/fleet.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/status.h"

// One URL.
struct source {
    struct fleet *fleet;
    const struct origin *origin;
    struct event *lookup_due;
    struct lookup *lookup;
    bool is_failing;
};

struct fleet {
    struct fleet_params params;
    struct chooser *chooser;
    struct source *sources;
    size_t source_count;
    TAILQ_HEAD(, replica) replicas;
    struct buffer candidates; // of struct standing *, kept for its memory
    uint64_t block_count;
    uint64_t known_block_count;
    uint64_t lookup_failure_count;
};

static void remove_if_unused(struct fleet *fleet, struct replica *replica)
{
    if (replica->is_retired && replica->standing.open_count == 0) {
        TAILQ_REMOVE(&fleet->replicas, replica, link);
        replica_close(replica);
    }
}

static bool lists(const struct lookup_result *result, const struct address *address)
{
    for (size_t i = 0; i < result->count; i++) {
        if (strcmp(result->addresses[i].text, address->text) == 0) {
            return true;
        }
    }
    return false;
}

static void retire_unlisted(struct source *source, const struct lookup_result *result)
{
    for (struct replica *next, *each = TAILQ_FIRST(&source->fleet->replicas); each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->origin == source->origin && !each->is_retired && !lists(result, &each->address)) {
            LOG_INFO("replica %s has left %s", each->address.text, source->origin->host);
            each->is_retired = true;
            remove_if_unused(source->fleet, each);
        }
    }
}

static kvf_status admit(struct source *source, const struct address *address)
{
    struct fleet *fleet = source->fleet;
    struct replica *replica = NULL;
    TAILQ_FOREACH(replica, &fleet->replicas, link) {
        if (replica->origin == source->origin &&
            strcmp(replica->address.text, address->text) == 0) {
            replica->is_retired = false;
            return KVF_OK;
        }
    }
    TRY(replica_open(source->origin, address, &fleet->params.health, &replica));
    TAILQ_INSERT_TAIL(&fleet->replicas, replica, link);
    return KVF_OK;
}

// `failure` is NULL after a success.
static void end_lookup(struct source *source, const char *failure)
{
    if (failure && !source->is_failing) {
        LOG_WARNING("cannot resolve %s, so its replicas stay as they are: %s", source->origin->host,
                    failure);
    }
    source->is_failing = failure != NULL;
    source->fleet->lookup_failure_count += source->is_failing;
    if (source->is_failing || !source->origin->is_numeric) {
        uint32_t delay_ms = source->fleet->params.dns_interval_ms;
        event_add(source->lookup_due, TIMEVAL_OF_MS(delay_ms));
    }
    lookup_close(source->lookup);
    source->lookup = NULL;
}

static void on_resolved(void *argument, const struct lookup_result *result)
{
    struct source *source = argument;
    if (result->count == 0) {
        end_lookup(source, result->error);
        return;
    }
    retire_unlisted(source, result);
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < result->count && status == KVF_OK; i++) {
        status = admit(source, &result->addresses[i]);
    }
    end_lookup(source, status == KVF_OK ? NULL : kvf_last_error());
}

static void on_lookup_due(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct source *source = argument;
    if (lookup_open(event_get_base(source->lookup_due), source->origin->host, source->origin->port,
                    on_resolved, source, &source->lookup) != KVF_OK) {
        end_lookup(source, kvf_last_error());
    }
}

static kvf_status start(struct fleet *fleet)
{
    TRY(chooser_open(fleet->params.prefix_memory_bytes, &fleet->chooser));
    struct event_base *events = transfers_events(fleet->params.health.transfers);
    const struct origin *origins = fleet->params.origins->data;
    size_t origin_count = BUFFER_COUNT(*fleet->params.origins, struct origin);
    fleet->sources = calloc(origin_count, sizeof *fleet->sources);
    if (!fleet->sources) {
        return FAIL_NO_MEMORY();
    }
    for (; fleet->source_count < origin_count; fleet->source_count++) {
        struct source *source = &fleet->sources[fleet->source_count];
        source->fleet = fleet;
        source->origin = &origins[fleet->source_count];
        source->lookup_due = evtimer_new(events, on_lookup_due, source);
        if (!source->lookup_due) {
            return FAIL_NO_MEMORY();
        }
        event_active(source->lookup_due, EV_TIMEOUT, 0);
    }
    return KVF_OK;
}

kvf_status fleet_open(const struct fleet_params *params, struct fleet **opened)
{
    struct fleet *fleet = calloc(1, sizeof *fleet);
    if (!fleet) {
        return FAIL_NO_MEMORY();
    }
    fleet->params = *params;
    TAILQ_INIT(&fleet->replicas);
    kvf_status status = start(fleet);
    if (status != KVF_OK) {
        fleet_close(fleet);
        return status;
    }
    *opened = fleet;
    return KVF_OK;
}

void fleet_close(struct fleet *fleet)
{
    if (!fleet) {
        return;
    }
    for (struct replica *next, *each = TAILQ_FIRST(&fleet->replicas); each; each = next) {
        next = TAILQ_NEXT(each, link);
        ASSERT(each->standing.open_count == 0);
        replica_close(each);
    }
    for (size_t i = 0; i < fleet->source_count; i++) {
        lookup_close(fleet->sources[i].lookup);
        event_free(fleet->sources[i].lookup_due);
    }
    free(fleet->sources);
    buffer_free(&fleet->candidates);
    chooser_close(fleet->chooser);
    free(fleet);
}

static bool is_candidate(const struct replica *replica, const struct tried *tried)
{
    for (size_t i = 0; i < tried->count; i++) {
        if (tried->ids[i] == replica->standing.id) {
            return false;
        }
    }
    return replica->is_healthy && !replica->is_retired;
}

bool fleet_has_untried(const struct fleet *fleet, const struct tried *tried)
{
    const struct replica *replica = NULL;
    TAILQ_FOREACH(replica, &fleet->replicas, link) {
        if (is_candidate(replica, tried)) {
            return true;
        }
    }
    return false;
}

struct replica *fleet_take(struct fleet *fleet, const struct buffer *hashes, struct tried *tried,
                           size_t *known_count)
{
    ASSERT(tried->count < COUNT_OF(tried->ids));
    buffer_clear(&fleet->candidates);
    struct replica *replica = NULL;
    TAILQ_FOREACH(replica, &fleet->replicas, link) {
        struct standing *standing = &replica->standing;
        if (is_candidate(replica, tried)) {
            BUFFER_PUSH(&fleet->candidates, standing);
        }
    }
    struct standing **candidates = fleet->candidates.data;
    size_t candidate_count = BUFFER_COUNT(fleet->candidates, struct standing *);
    if (candidate_count == 0) {
        return NULL;
    }
    size_t hash_count = BUFFER_COUNT(*hashes, uint64_t);
    struct pick pick =
        chooser_pick(fleet->chooser, hashes->data, hash_count, candidates, candidate_count);
    replica = (struct replica *)candidates[pick.index];
    replica->standing.open_count++;
    replica->request_count++;
    tried->ids[tried->count++] = replica->standing.id;
    fleet->block_count += hash_count;
    fleet->known_block_count += pick.prefix_count;
    if (known_count) {
        *known_count = pick.prefix_count;
    }
    LOG_DEBUG("a request goes to %s, which has seen %zu of its %zu blocks", replica->address.text,
              pick.prefix_count, hash_count);
    return replica;
}

void fleet_give_back(struct fleet *fleet, struct replica *replica)
{
    replica->standing.open_count--;
    remove_if_unused(fleet, replica);
}

static void write_total(struct buffer *out, const char *name, const char *help, uint64_t value)
{
    metrics_declare(out, name, "counter", help);
    metrics_sample(out, name, NULL, NULL, value);
}

static void write_replicas(const struct fleet *fleet, const char *role, const char *name,
                           size_t metric, struct buffer *out)
{
    const struct replica *replica = NULL;
    TAILQ_FOREACH(replica, &fleet->replicas, link) {
        uint64_t values[] = {replica->is_healthy && !replica->is_retired,
                             replica->standing.open_count, replica->request_count,
                             replica->failure_count};
        char labels[sizeof replica->address + 64]; // an address needs no escaping
        snprintf(labels, sizeof labels, "%sreplica=\"%s\",host", role, replica->address.text);
        metrics_sample(out, name, labels, replica->origin->host, values[metric]);
    }
}

void fleet_write_metrics(const struct fleet *fleet, const struct fleet *prefillers,
                         struct buffer *out)
{
    static const char *const metrics[][3] = {
        {"route_replica_healthy", "gauge", "Whether the replica is given requests."},
        {"route_replica_requests_open", "gauge", "Requests that the replica is answering."},
        {"route_replica_requests_total", "counter", "Requests sent to the replica."},
        {"route_replica_failures_total", "counter", "Those that it turned away or broke off."},
    };
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        metrics_declare(out, metrics[i][0], metrics[i][1], metrics[i][2]);
        write_replicas(fleet, prefillers ? "role=\"decode\"," : "", metrics[i][0], i, out);
        if (prefillers) {
            write_replicas(prefillers, "role=\"prefill\",", metrics[i][0], i, out);
        }
    }
    write_total(out, "route_prefix_blocks_total", "Blocks of the prompts sent to replicas.",
                fleet->block_count);
    write_total(out, "route_prefix_blocks_known_total",
                "Those that went to a replica which had been sent them before.",
                fleet->known_block_count);
    write_total(out, "route_dns_failures_total", "Lookups of a replica's name that failed.",
                fleet->lookup_failure_count + (prefillers ? prefillers->lookup_failure_count : 0));
}
