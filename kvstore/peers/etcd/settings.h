// A membership's parameters, checked and copied.
#ifndef KVFERRY_KVSTORE_PEERS_ETCD_SETTINGS_H
#define KVFERRY_KVSTORE_PEERS_ETCD_SETTINGS_H

#include <limits.h>

#include "kvstore/peers/etcd.h"

enum {
    MAX_ENDPOINTS = 16,
    URL_BYTES = 512,
    FOLDER_BYTES = 512,
    ADDRESS_BYTES = 272, // the longest name in DNS, and a port
};

struct endpoint {
    char url[URL_BYTES]; // with no '/' at its end
    bool is_loopback;
    bool uses_tls;
};

struct etcd_settings {
    struct endpoint endpoints[MAX_ENDPOINTS];
    size_t endpoint_count;

    // "PREFIX/members/". A member's key is this and its address, and has no value.
    char folder[FOLDER_BYTES];
    char own_address[ADDRESS_BYTES];
    char ca_file[PATH_MAX]; // these three may be ""
    char cert_file[PATH_MAX];
    char key_file[PATH_MAX];
    uint32_t lease_seconds;
};

// `settings` starts zeroed.
kvf_status settings_read(const struct etcd_params *params, struct etcd_settings *settings);

// Whether these bytes can stand in a list of addresses.
bool is_listable(const char *address, size_t length);

#endif
