// `kvferry bench`: each figure beside its baseline, taken in turns within one run.
#ifndef KVFERRY_TOOLS_BENCH_BENCH_H
#define KVFERRY_TOOLS_BENCH_BENCH_H

#include <jansson.h>

#include "base/files.h"
#include "tools/bench/gpu_tools.h"
#include "transport/transport.h"

enum {
    MAX_RUN_COUNT = 50,
    MAX_SAMPLES = 1000, // of one figure, which may take several in each run
    MAX_COPY_THREADS = 64,
};

struct bench {
    const char *parent_directory;
    uint64_t size_bytes;
    uint64_t run_count;
    uint64_t thread_count;
    uint64_t chunk_count;
    uint64_t shard_count;
    const char *trace_path;
    const char *kv_path; // without it nothing is compressed
    bool json;
    struct transport_params transport; // what the flags say of it
    const char *peer_address;

    struct path directory;       // scratch, removed at the end
    const struct gpu_tools *gpu; // NULL without a GPU
    json_t *rows;
};

enum bound {
    NO_TARGET,
    AT_LEAST,
    AT_MOST
};

struct row {
    const char *name;
    double value;
    const char *unit;
    const char *baseline_name; // NULL if there is none: a target then bounds the value itself
    double baseline;
    enum bound bound;
    double target; // for value / baseline
};

void bench_report(struct bench *bench, struct row row);

struct samples {
    double values[MAX_SAMPLES];
    size_t count;
};

void samples_add(struct samples *samples, double value);
double samples_median(struct samples *samples);
double seconds_since(uint64_t start_ns);

static inline double gigabytes_per_second(uint64_t bytes, double seconds)
{
    return (double)bytes / seconds / 1e9;
}

kvf_status bench_gpu(struct bench *bench);
kvf_status bench_gemm(struct bench *bench);
kvf_status bench_attention(struct bench *bench);
kvf_status bench_layouts(struct bench *bench);
kvf_status bench_host(struct bench *bench);
kvf_status bench_disk(struct bench *bench);
kvf_status bench_lookup(struct bench *bench);
kvf_status bench_index(struct bench *bench);
kvf_status bench_peers(struct bench *bench);
kvf_status bench_transport(struct bench *bench);

#endif
