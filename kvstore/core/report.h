// The store's state, for people and for Prometheus.
#ifndef KVFERRY_KVSTORE_CORE_REPORT_H
#define KVFERRY_KVSTORE_CORE_REPORT_H

#include "kvstore/core/store.h"

void report_metrics(struct store *store, struct buffer *out);

// The same numbers, with the drives and the namespaces. free() it. NULL for lack of memory.
char *report_json(struct store *store);

#endif
