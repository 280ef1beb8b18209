#include "kvstore/core/report.h"

#include <jansson.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/digest.h"
#include "kvstore/peers/cluster.h"

struct gauges {
    struct occupancy occupancy;
    uint64_t shards;
    uint64_t index_bytes;
    uint64_t clients;
    uint64_t transfers;
    uint64_t quarantined_bytes;
    uint64_t pins;
    uint64_t leases;
    uint64_t takes;
    uint64_t handoff_bytes[2];
    uint64_t queued_chunks;
};

struct numbers {
    struct counters counters;
    struct gauges gauges;
};

struct labels {
    const char *name;
    const char *const *values; // ends with NULL
};

struct metric {
    const char *name; // a counter gets "_total" behind it in Prometheus
    size_t offset;    // in struct numbers
    const struct labels *labels;
    const char *help;
};

static const struct labels by_tier = {"tier", (const char *const[]){"ram", "disk", NULL}};
static const struct labels by_source = {"tier", (const char *const[]){"ram", "disk", "peer", NULL}};
static const struct labels by_miss_reason = {
    "reason", (const char *const[MISS_REASONS + 1]){"absent", "incomplete", "evicted", "corrupt",
                                                    "disk_error", "no_room", "timeout", "peer"}};
static const struct labels by_drop_reason = {
    "reason", (const char *const[DROP_REASONS + 1]){"no_room", "purged", "timeout", "abandoned"}};
static const struct labels by_lease_end = {
    "reason", (const char *const[LEASE_ENDS + 1]){"released", "abandoned", "expired"}};
static const struct labels by_side = {"side", (const char *const[]){"giving", "taking", NULL}};
static const char *const operation_names[TIMED_OPERATIONS] = {
    "lookup", "fetch_ram", "fetch_disk", "fetch_peer", "load",
    "store",  "disk_read", "disk_write", "commit"};

#define COUNTER(name) #name, offsetof(struct numbers, counters.name)
#define GAUGE(name) #name, offsetof(struct numbers, gauges.name)
#define OCCUPANCY(name) #name, offsetof(struct numbers, gauges.occupancy.name)

static const struct metric metrics[] = {
    {COUNTER(lookups), NULL, "Lookups."},
    {COUNTER(lookup_tokens), NULL, "Tokens that lookups asked for."},
    {COUNTER(matched_tokens), NULL, "Tokens that lookups found."},
    {COUNTER(hits), &by_source, "Chunks handed to loads, by the tier that had them."},
    {COUNTER(hit_tokens), &by_source, "Tokens handed to loads, by the tier that had them."},
    {COUNTER(misses), &by_miss_reason,
     "Lookups that found nothing, and steps of loads that failed."},
    {COUNTER(read_bytes), &by_tier, "Bytes read from the tier."},
    {COUNTER(written_bytes), &by_tier, "Bytes written to the tier."},
    {COUNTER(evictions), &by_tier, "Chunks evicted from the tier."},
    {COUNTER(dropped_stores), &by_drop_reason, "Steps of stores that were not published."},
    {COUNTER(unwritten_chunks), NULL, "Chunks that the disk was too slow or too small to take."},
    {COUNTER(declined_chunks), NULL, "Chunks that were not written, to spare the drives."},
    {COUNTER(compression_saved_bytes), NULL,
     "What the bytes written to RAM would be more, if raw."},
    {COUNTER(prefetched_bytes), NULL, "Bytes brought into RAM ahead of a load."},
    {COUNTER(checksum_failures), NULL, "Shards that failed their checksum in a load."},
    {COUNTER(disk_errors), NULL, "Reads, writes and commits that failed."},
    {COUNTER(purged_chunks), NULL, "Chunks removed by purges."},
    {COUNTER(protocol_errors), NULL, "Connections closed for a malformed message."},
    {COUNTER(peer_read_bytes), NULL, "Bytes read from other nodes."},
    {COUNTER(peer_requests), NULL, "Requests to other nodes."},
    {COUNTER(peer_timeouts), NULL, "Requests to the directory that were not answered in time."},
    {COUNTER(peer_drops), NULL, "Links to other nodes that went down."},
    {COUNTER(peer_offered_chunks), NULL, "Chunks that a spare node took over."},
    {COUNTER(ended_leases), &by_lease_end, "Leases of hand-offs that have ended."},
    {COUNTER(handoff_tokens), NULL, "Tokens that hand-offs brought from other nodes."},
    {OCCUPANCY(capacity_bytes), &by_tier, "Bytes that the tier can hold."},
    {OCCUPANCY(used_bytes), &by_tier, "Bytes of the tier in use."},
    {OCCUPANCY(chunks), NULL, "Chunks in any tier."},
    {GAUGE(shards), NULL, "Shards in any tier."},
    {GAUGE(index_bytes), NULL, "Memory taken by the index."},
    {GAUGE(clients), NULL, "Connections."},
    {GAUGE(transfers), NULL, "Steps of loads and stores in flight; each pins its chunks."},
    {GAUGE(quarantined_bytes), NULL, "RAM that a late or lost transfer may still touch."},
    {GAUGE(pins), NULL, "Holds of clients, hand-offs and fetches from other nodes."},
    {GAUGE(leases), NULL, "Hand-offs that are being given, or wait to be taken."},
    {GAUGE(takes), NULL, "Hand-offs that are being taken."},
    {GAUGE(handoff_bytes), &by_side, "The part of --handoff-ram that is in use."},
    {GAUGE(queued_chunks), NULL, "Chunks waiting to be written to disk."},
};

static struct numbers take_numbers(struct store *store)
{
    disk_check_files(store);
    struct gauges gauges = {
        .occupancy = store_occupancy(store),
        .shards = store->index.shards.count,
        .index_bytes = index_used_bytes(&store->index),
        .clients = store->session_count,
        .transfers = store->tickets.count,
        .quarantined_bytes = store->tickets.overdue_pages * PAGE_BYTES,
        .pins = store->holds.count,
        .leases = store->handoffs.lease_count,
        .takes = store->handoffs.take_count,
        .handoff_bytes = {store->handoffs.giving.granted_bytes,
                          store->handoffs.taking.granted_bytes},
        .queued_chunks = store->disk.queued_count,
    };
    return (struct numbers){store->counters, gauges};
}

static const uint64_t *values_of(const struct numbers *numbers, const struct metric *metric)
{
    return (const uint64_t *)((const char *)numbers + metric->offset);
}

void report_metrics(struct store *store, struct buffer *out)
{
    struct numbers numbers = take_numbers(store);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        bool is_counter = metric->offset < offsetof(struct numbers, gauges);
        char name[64];
        snprintf(name, sizeof name, "%s%s", metric->name, is_counter ? "_total" : "");
        metrics_declare(out, name, is_counter ? "counter" : "gauge", metric->help);
        const uint64_t *values = values_of(&numbers, metric);
        if (!metric->labels) {
            metrics_sample(out, name, NULL, NULL, *values);
        }
        for (size_t i = 0; metric->labels && metric->labels->values[i]; i++) {
            metrics_sample(out, name, metric->labels->name, metric->labels->values[i], values[i]);
        }
    }
    metrics_declare(out, "drive_up", "gauge", "1 while the drive is in use, 0 once it has failed.");
    for (uint32_t i = 0; i < store->disk.drive_count; i++) {
        const struct drive *drive = &store->disk.drives[i];
        metrics_sample(out, "drive_up", "path", drive->directory.label, !drive->failed);
    }
    if (store->cluster) {
        cluster_metrics(store, out);
    }
    metrics_declare(out, "duration_seconds", "histogram", "How long operations took.");
    for (size_t i = 0; i < TIMED_OPERATIONS; i++) {
        metrics_histogram(out, "duration_seconds", operation_names[i],
                          &store->counters.durations[i]);
    }
}

static json_t *metric_json(const struct labels *labels, const uint64_t *values)
{
    if (!labels) {
        return json_integer((json_int_t)*values);
    }
    json_t *object = json_object();
    for (size_t i = 0; labels->values[i]; i++) {
        json_object_set_new(object, labels->values[i], json_integer((json_int_t)values[i]));
    }
    return object;
}

static json_t *drives_json(const struct disk_tier *disk)
{
    json_t *array = json_array();
    for (const struct drive *drive = disk->drives; drive < disk->drives + disk->drive_count;
         drive++) {
        uint64_t capacity_bytes = drive->directory.data_bytes;
        uint64_t used_bytes = capacity_bytes - drive->extents.free_pages * PAGE_BYTES;
        json_array_append_new(
            array, json_pack("{ss sI sI sb sb sb}", "path", drive->directory.label,
                             "capacity_bytes", (json_int_t)capacity_bytes, "used_bytes",
                             (json_int_t)used_bytes, "up", !drive->failed, "io_uring",
                             drive->uses_io_uring, "direct_io", drive->directory.has_direct_io));
    }
    return array;
}

static json_t *namespaces_json(const struct catalog *catalog)
{
    json_t *array = json_array();
    const struct space *space;
    LIST_FOREACH(space, catalog, link) {
        uint64_t used_bytes[] = {space->pages[TIER_RAM] * PAGE_BYTES,
                                 space->pages[TIER_DISK] * PAGE_BYTES};
        json_array_append_new(array, json_pack("{ss sI so so?}", "id",
                                               digest_to_hex(&space->shape.id).text, "chunks",
                                               (json_int_t)space->chunk_count, "used_bytes",
                                               metric_json(&by_tier, used_bytes), "description",
                                               json_loads(space->description, 0, NULL)));
    }
    return array;
}

char *report_json(struct store *store)
{
    struct numbers numbers = take_numbers(store);
    uint64_t uptime_seconds = (clock_now_ns() - store->started_ns) / NS_PER_SECOND;
    json_t *root = json_pack("{ss sI sI sb}", "version", kvf_version(), "epoch",
                             (json_int_t)store->epoch, "uptime_seconds", (json_int_t)uptime_seconds,
                             "huge_pages", store->pool.has_huge_pages);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        json_object_set_new(root, metric->name,
                            metric_json(metric->labels, values_of(&numbers, metric)));
    }
    json_object_set_new(root, "drives", drives_json(&store->disk));
    json_object_set_new(root, "namespaces", namespaces_json(&store->catalog));
    if (store->cluster) {
        json_object_set_new(root, "cluster", cluster_json(store));
    }
    char *text = root ? json_dumps(root, JSON_COMPACT) : NULL;
    json_decref(root);
    return text;
}
