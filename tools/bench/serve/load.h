// Keeps a number of requests in flight until every conversation has had its turns.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_LOAD_H
#define KVFERRY_TOOLS_BENCH_SERVE_LOAD_H

#include "tools/bench/serve/endpoint.h"
#include "tools/bench/serve/results.h"

// A request that fails is only counted in `results`, and ends its conversation.
kvf_status load_run(const struct endpoint *endpoint, const struct workload *workload,
                    uint64_t concurrency, struct results *results);

#endif
