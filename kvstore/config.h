// The flags of `kvferry store`, which an embedded store takes too.
#ifndef KVFERRY_KVSTORE_CONFIG_H
#define KVFERRY_KVSTORE_CONFIG_H

#include "base/options.h"
#include "kvstore/eviction/quotas.h"

struct cluster_config {
    const char *listen_address; // NULL on a node that is in no cluster
    const char *own_address;
    const char *peers;
    const char *etcd_urls;
    const char *etcd_prefix;
    const char *etcd_ca_file;
    const char *etcd_cert_file;
    const char *etcd_key_file;
    const char *key_file;
    const char *transport;
    const char *devices;
    uint64_t timeout_ms;
    uint64_t stall_ms;
    bool refuses_tcp;
};

// Its text points into the arguments that it was read from.
struct store_config {
    const char *socket_path;
    const char *socket_group;
    const char *metrics_address;
    const char *log_level;
    uint64_t ram_bytes;
    uint64_t handoff_bytes;
    struct text_list disks;
    uint64_t disk_bytes;        // over all drives
    uint64_t daily_write_bytes; // likewise; 0 for no limit
    uint64_t read_limit_bytes;  // a second, likewise
    const char *compression;
    uint64_t compresses; // from `compression`: see hello_reply
    const char *eviction;
    bool learns; // from `eviction`
    struct text_list quota_items;
    struct quotas quotas;
    uint64_t flush_timeout_ms;
    uint64_t stall_timeout_ms;
    bool discard_unknown_format;
    bool no_io_uring;
    struct cluster_config cluster;
};

extern const struct flag store_flags[];

// `socket_path`, if not NULL, takes the place of --socket. Free the config whatever is returned.
kvf_status store_config_read(const char *const *arguments, const char *socket_path,
                             struct store_config *config);
void store_config_free(struct store_config *config);

#endif
