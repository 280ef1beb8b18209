// A real etcd on loopback, with its data in the test's directory. It ends with the test.
#ifndef KVFERRY_TESTS_SUPPORT_ETCD_SERVER_H
#define KVFERRY_TESTS_SUPPORT_ETCD_SERVER_H

#include "tests/support/harness.h"

// A URL whose port is ours until the test ends. It refuses connections until etcd starts there.
struct path reserve_url(const char *scheme);

// Makes NAME.pem and NAME.key for 127.0.0.1. With no `authority` it is one.
void make_certificate(const char *name, const char *authority);
struct path certificate_file(const char *name);
struct path key_file(const char *name);

// Returns once it serves. `data` names its directory. For https it shows the certificate "server",
// and demands one from "authority".
void start_etcd(const char *url, const char *data);
void kill_etcd(void);
void freeze_etcd(void);
void thaw_etcd(void);

void etcd_put(const char *key);
void etcd_delete_prefix(const char *prefix);

// 0 if the key is absent, or has no lease.
int64_t etcd_lease_of(const char *key);
void etcd_revoke(int64_t lease);

#endif
