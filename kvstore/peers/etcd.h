// Membership by etcd leases: the table of the module "etcd", which keeps libcurl out of libkvferry.
#ifndef KVFERRY_KVSTORE_PEERS_ETCD_H
#define KVFERRY_KVSTORE_PEERS_ETCD_H

#include "base/module.h"

struct etcd_params {
    const char *urls;    // of etcd's members, parted by ','
    const char *prefix;  // of this cluster's keys
    const char *ca_file; // these three may be NULL
    const char *cert_file;
    const char *key_file;
    const char *own_address;
    uint32_t lease_seconds;
    int wakeup_fd; // an eventfd, signalled when there is news

    // For what an operator should hear. Called from the membership's thread.
    void (*log)(kvf_log_level level, const char *line);
};

struct membership;

// A membership has a thread of its own. One other thread makes these calls.
struct etcd_ops {
    struct module_header header;

    // Why this thread's last call failed.
    const char *(*last_error)(void);

    // Copies the parameters. It fails for wrong ones, and never waits for etcd.
    kvf_status (*join)(const struct etcd_params *params, struct membership **membership);

    // Gives up the lease, if etcd answers soon.
    void (*leave)(struct membership *membership);

    // The members' addresses, parted by ',', if they have changed since the last call; else NULL.
    // While etcd is away they do not change. free() the text.
    char *(*take_members)(struct membership *membership);
    bool (*is_connected)(struct membership *membership);
};

#endif
