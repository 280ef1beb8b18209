#include "kvstore/config.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "kvstore/wire.h"

#define DEFAULT_RAM_BYTES (8 * GIB)
#define DEFAULT_ETCD_PREFIX "/kvferry/"
#define MIN_RAM_BYTES MIB
#define MIN_DRIVE_BYTES (8 * MIB)
#define MAX_TIER_BYTES (15 * TIB) // pages are numbered in 32 bits

enum {
    DEFAULT_TIMEOUT_MS = 30 * 1000,
    DEFAULT_PEER_TIMEOUT_MS = 100,
    DEFAULT_PEER_STALL_MS = 5000,
    LONGEST_PEER_WAIT_MS = 3600 * 1000,
};

#define FIELD(name) offsetof(struct store_config, name)

const struct flag store_flags[] = {
    {"socket", OPTION_TEXT, FIELD(socket_path), "PATH", "the Unix socket to serve (required)"},
    {"ram", OPTION_SIZE, FIELD(ram_bytes), "SIZE",
     "the RAM tier (default: 8GiB, or a quarter of memory if less)"},
    {"disk", OPTION_LIST, FIELD(disks), "DIR", "a directory for the disk tier; one for each drive"},
    {"disk-size", OPTION_SIZE, FIELD(disk_bytes), "SIZE", "the disk tier, over all its drives"},
    {"disk-writes-per-day", OPTION_SIZE, FIELD(daily_write_bytes), "SIZE",
     "spare the drives: write no more, over all of them (default: no limit)"},
    {"disk-read-limit", OPTION_SIZE, FIELD(read_limit_bytes), "SIZE",
     "read no more in a second, over all drives (default: no limit)"},
    {"compression", OPTION_TEXT, FIELD(compression), "WHEN",
     "of bfloat16, without loss: on, off, or auto for where it is faster (default)"},
    {"eviction", OPTION_TEXT, FIELD(eviction), "NAME", "learned or lru (default: learned)"},
    {"quota", OPTION_LIST, FIELD(quota_items), "TENANT=N%",
     "evict this tenant's chunks first while it has more of a tier"},
    {"handoff-ram", OPTION_SIZE, FIELD(handoff_bytes), "SIZE",
     "that prefill/decode may hold, each way (default: half of --ram)"},
    {"metrics", OPTION_TEXT, FIELD(metrics_address), "HOST:PORT", "serve /metrics and /health"},
    {"socket-group", OPTION_TEXT, FIELD(socket_group), "GROUP",
     "let this group connect, and so read all KV"},
    {"flush-timeout-ms", OPTION_COUNT, FIELD(flush_timeout_ms), "N",
     "when told to stop: for leases, and then for the disk (default: 30000)"},
    {"stall-timeout-ms", OPTION_COUNT, FIELD(stall_timeout_ms), "N",
     "give up a drive that is silent for this long (default: 30000)"},
    {"discard-unknown-format", OPTION_SWITCH, FIELD(discard_unknown_format), NULL,
     "empty a --disk that has another format version"},
    {"no-io-uring", OPTION_SWITCH, FIELD(no_io_uring), NULL, "read and write with threads"},
    {"listen", OPTION_TEXT, FIELD(cluster.listen_address), "HOST:PORT",
     "share chunks with the other nodes of a cluster"},
    {"advertise", OPTION_TEXT, FIELD(cluster.own_address), "HOST:PORT",
     "how they reach this one (default: as --listen)"},
    {"peers", OPTION_TEXT, FIELD(cluster.peers), "HOST:PORT,...",
     "those nodes; this one may be among them"},
    {"etcd", OPTION_TEXT, FIELD(cluster.etcd_urls), "URL,...", "find them through etcd"},
    {"etcd-prefix", OPTION_TEXT, FIELD(cluster.etcd_prefix), "TEXT",
     "of this cluster's keys (default: " DEFAULT_ETCD_PREFIX ")"},
    {"etcd-ca", OPTION_TEXT, FIELD(cluster.etcd_ca_file), "FILE",
     "the authority of etcd's certificate"},
    {"etcd-cert", OPTION_TEXT, FIELD(cluster.etcd_cert_file), "FILE",
     "this node's certificate for etcd"},
    {"etcd-key", OPTION_TEXT, FIELD(cluster.etcd_key_file), "FILE", "and its key"},
    {"key-file", OPTION_TEXT, FIELD(cluster.key_file), "FILE",
     "the cluster's key; required beyond loopback"},
    {"transport", OPTION_TEXT, FIELD(cluster.transport), "NAME", "ucx or libfabric"},
    {"net-devices", OPTION_TEXT, FIELD(cluster.devices), "NAME,...",
     "the cards to use (default: all)"},
    {"no-tcp", OPTION_SWITCH, FIELD(cluster.refuses_tcp), NULL, "refuse to move KV over TCP"},
    {"peer-timeout-ms", OPTION_COUNT, FIELD(cluster.timeout_ms), "N",
     "how long a lookup waits for the other nodes (default: 100)"},
    {"peer-stall-ms", OPTION_COUNT, FIELD(cluster.stall_ms), "N",
     "drop a peer that is silent for this long (default: 5000)"},
    {"log-level", OPTION_TEXT, FIELD(log_level), "LEVEL", "debug, info, warning or error"},
    {0},
};

static kvf_status check_ram(struct store_config *config)
{
    uint64_t memory_bytes = machine_memory_bytes();
    if (config->ram_bytes == 0) {
        config->ram_bytes = MIN(DEFAULT_RAM_BYTES, round_down(memory_bytes / 4, 2 * MIB));
    }
    if (config->ram_bytes < MIN_RAM_BYTES) {
        return FAIL(KVF_INVALID, "--ram is %s, and the least is %s: did you leave out the unit?",
                    format_size(config->ram_bytes).text, format_size(MIN_RAM_BYTES).text);
    }
    if (config->ram_bytes >= MIN(memory_bytes, MAX_TIER_BYTES)) {
        return FAIL(KVF_INVALID, "--ram is %s, but this machine or container has only %s",
                    format_size(config->ram_bytes).text, format_size(memory_bytes).text);
    }
    if (config->handoff_bytes > config->ram_bytes) {
        return FAIL(KVF_INVALID, "--handoff-ram is a part of --ram, and so at most %s",
                    format_size(config->ram_bytes).text);
    }
    config->handoff_bytes = config->handoff_bytes ? config->handoff_bytes : config->ram_bytes / 2;
    return KVF_OK;
}

static kvf_status check_disks(const struct store_config *config)
{
    if (config->disks.count == 0) {
        return config->disk_bytes == 0 ? KVF_OK : FAIL(KVF_INVALID, "--disk-size needs a --disk");
    }
    if (config->disk_bytes == 0) {
        return FAIL(KVF_INVALID, "--disk needs a --disk-size, such as 100GiB");
    }
    if (config->read_limit_bytes > 0 && config->read_limit_bytes < MIB * config->disks.count) {
        return FAIL(KVF_INVALID, "--disk-read-limit is %s, and the least is 1MiB for each --disk",
                    format_size(config->read_limit_bytes).text);
    }
    uint64_t drive_bytes = config->disk_bytes / config->disks.count;
    if (drive_bytes < MIN_DRIVE_BYTES || drive_bytes > MAX_TIER_BYTES) {
        return FAIL(KVF_INVALID, "--disk-size gives each --disk %s, and that must be from %s to %s",
                    format_size(drive_bytes).text, format_size(MIN_DRIVE_BYTES).text,
                    format_size(MAX_TIER_BYTES).text);
    }
    return KVF_OK;
}

// The code is faster than a bus, a drive or a network, and slower than a processor's plain copy.
static kvf_status check_compression(struct store_config *config)
{
    const char *when = config->compression ? config->compression : "auto";
    bool is_on = strcmp(when, "on") == 0;
    if (!is_on && strcmp(when, "auto") != 0) {
        return strcmp(when, "off") == 0
                   ? KVF_OK
                   : FAIL(KVF_INVALID, "--compression is '%s': choose auto, on or off", when);
    }
    bool leaves_ram = config->disks.count > 0 || config->cluster.listen_address;
    config->compresses = 1U << KVF_MEMORY_CUDA | (is_on || leaves_ram ? 1U << KVF_MEMORY_HOST : 0);
    return KVF_OK;
}

static kvf_status check_eviction(struct store_config *config)
{
    config->learns = !config->eviction || strcmp(config->eviction, "learned") == 0;
    if (!config->learns && strcmp(config->eviction, "lru") != 0) {
        return FAIL(KVF_INVALID, "--eviction is '%s': choose learned or lru", config->eviction);
    }
    return quotas_read(&config->quota_items, &config->quotas);
}

static kvf_status check_cluster(const struct cluster_config *config)
{
    if (!config->listen_address && (config->peers || config->etcd_urls || config->own_address)) {
        return FAIL(KVF_INVALID, "--peers, --etcd and --advertise need a --listen");
    }
    if (config->peers && config->etcd_urls) {
        return FAIL(KVF_INVALID, "give --peers or --etcd, not both");
    }
    if (MIN(config->timeout_ms, config->stall_ms) == 0 ||
        MAX(config->timeout_ms, config->stall_ms) > LONGEST_PEER_WAIT_MS) {
        return FAIL(KVF_INVALID, "--peer-timeout-ms and --peer-stall-ms must be from 1 to %d",
                    LONGEST_PEER_WAIT_MS);
    }
    return KVF_OK;
}

kvf_status store_config_read(const char *const *arguments, const char *socket_path,
                             struct store_config *config)
{
    *config = (struct store_config){.flush_timeout_ms = DEFAULT_TIMEOUT_MS,
                                    .stall_timeout_ms = DEFAULT_TIMEOUT_MS,
                                    .cluster.etcd_prefix = DEFAULT_ETCD_PREFIX,
                                    .cluster.timeout_ms = DEFAULT_PEER_TIMEOUT_MS,
                                    .cluster.stall_ms = DEFAULT_PEER_STALL_MS};
    TRY(options_parse(store_flags, arguments, config, NULL));
    if (socket_path) {
        config->socket_path = socket_path;
    }
    struct sockaddr_un address;
    TRY(wire_address(config->socket_path, &address));
    if (config->flush_timeout_ms > UINT32_MAX || config->stall_timeout_ms > UINT32_MAX ||
        config->stall_timeout_ms == 0) {
        return FAIL(KVF_INVALID,
                    "--flush-timeout-ms and --stall-timeout-ms go up to %u, and the "
                    "second must be above 0",
                    UINT32_MAX);
    }
    TRY(check_ram(config));
    TRY(check_disks(config));
    TRY(check_compression(config));
    TRY(check_eviction(config));
    TRY(check_cluster(&config->cluster));
    return config->log_level ? log_set_level(config->log_level) : KVF_OK;
}

void store_config_free(struct store_config *config)
{
    free(config->disks.storage);
    config->disks = (struct text_list){0};
    free(config->quota_items.storage);
    config->quota_items = (struct text_list){0};
}
