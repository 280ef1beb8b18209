// The suites "gpu" and "gemm": between GPU pages and the RAM tier, alone and beside GEMMs.
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "tools/bench/rig.h"

#define GEMM_SECONDS 0.4

enum {
    SHORT_TOKENS = 512,
    SHORT_RUN_FACTOR = 10,
    PAGE_COPY_RUNS = 3
};

enum way {
    LOADING,
    STORING,
    WAYS
};

static const char *const way_names[WAYS] = {"load", "store"};

// As many bytes as the rig moves, contiguous at both ends.
struct baseline {
    const struct rig *rig;
    uint8_t *pinned;
    void *on_device;
};

static kvf_status baseline_open(const struct rig *rig, struct baseline *baseline)
{
    *baseline = (struct baseline){.rig = rig};
    TRY(gpu_result(rig,
                   rig->bench->gpu->allocate(rig->kv_bytes, true, (void **)&baseline->pinned)));
    TRY(gpu_result(rig, rig->bench->gpu->allocate(rig->kv_bytes, false, &baseline->on_device)));
    return gpu_result(rig, rig->bench->gpu->copy(baseline->pinned, rig->memory, rig->kv_bytes));
}

static void baseline_close(struct baseline *baseline)
{
    baseline->rig->bench->gpu->release(baseline->pinned, true);
    baseline->rig->bench->gpu->release(baseline->on_device, false);
}

static kvf_status sample_contiguous(const struct baseline *baseline, enum way way,
                                    struct samples *rates)
{
    const struct rig *rig = baseline->rig;
    void *ends[WAYS] = {baseline->on_device, baseline->pinned};
    uint64_t start_ns = clock_now_ns();
    TRY(gpu_result(rig, rig->bench->gpu->copy(ends[way], ends[!way], rig->kv_bytes)));
    samples_add(rates, gigabytes_per_second(rig->kv_bytes, seconds_since(start_ns)));
    return KVF_OK;
}

static int page_kib(const struct rig *rig)
{
    return (int)(rig->page_bytes / KIB);
}

static kvf_status report_page_copies(const struct baseline *baseline, enum way way, bool batched,
                                     double contiguous)
{
    const struct rig *rig = baseline->rig;
    size_t count = rig->kv_bytes / rig->page_bytes;
    void **addresses = malloc(2 * count * sizeof *addresses);
    if (!addresses) {
        return FAIL_NO_MEMORY();
    }
    void **ends[WAYS] = {addresses, addresses + count};
    for (size_t i = 0; i < count; i++) {
        uint32_t part = (uint32_t)(i / rig->table_length);
        ends[0][i] = rig_page(rig, part / 2, part % 2, rig->loaded_blocks[i % rig->table_length]);
        ends[1][i] = baseline->pinned + i * rig->page_bytes;
    }
    struct samples rates = {0};
    kvf_status status = KVF_OK;
    for (uint64_t run = 0; run < MIN(rig->bench->run_count, PAGE_COPY_RUNS) && status == KVF_OK;
         run++) {
        uint64_t start_ns = clock_now_ns();
        status =
            rig->bench->gpu->copy_pages(ends[way], ends[!way], rig->page_bytes, count, batched);
        samples_add(&rates, gigabytes_per_second(rig->kv_bytes, seconds_since(start_ns)));
    }
    free(addresses);
    if (status == KVF_OK) {
        struct path name = path_format("  %s, %d KiB pages, by %s", way_names[way], page_kib(rig),
                                       batched ? "cudaMemcpyBatchAsync" : "cudaMemcpyAsync");
        bench_report(rig->bench, (struct row){name.text, samples_median(&rates), "GB/s",
                                              "contiguous copy", contiguous, NO_TARGET, 0});
    }
    return status == KVF_UNSUPPORTED ? KVF_OK : gpu_result(rig, status);
}

// Loads take the prompt that the last store wrote.
static kvf_status report_way(const struct baseline *baseline, enum way way)
{
    const struct rig *rig = baseline->rig;
    struct samples ours = {0};
    struct samples contiguous = {0};
    for (uint64_t run = 1; run <= rig->bench->run_count; run++) {
        double seconds = 0;
        TRY(way == STORING
                ? rig_store(rig, run, rig->setup.token_count, &seconds)
                : rig_load(rig, rig->bench->run_count, rig->setup.token_count, &seconds));
        samples_add(&ours, gigabytes_per_second(rig->kv_bytes, seconds));
        TRY(sample_contiguous(baseline, way, &contiguous));
    }
    TRY(way == LOADING ? rig_verify(rig) : KVF_OK);
    double limit = samples_median(&contiguous);
    bool is_coded = rig->bench->kv_path != NULL;
    struct path name = path_format("GPU %s, %d KiB pages", way_names[way], page_kib(rig));
    bench_report(rig->bench,
                 (struct row){name.text, samples_median(&ours), "GB/s", "contiguous copy", limit,
                              AT_LEAST, is_coded && way == LOADING ? 1.2 : 0.93});
    if (is_coded) {
        return KVF_OK;
    }
    TRY(report_page_copies(baseline, way, true, limit));
    return report_page_copies(baseline, way, false, limit);
}

static kvf_status report_by_layer(const struct baseline *baseline)
{
    const struct rig *rig = baseline->rig;
    struct samples ours = {0};
    struct samples contiguous = {0};
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        double seconds = 0;
        TRY(rig_load_by_layer(rig, rig->bench->run_count, &seconds));
        samples_add(&ours, gigabytes_per_second(rig->kv_bytes, seconds));
        TRY(sample_contiguous(baseline, LOADING, &contiguous));
    }
    TRY(rig_verify(rig));
    struct path name = path_format("GPU load a layer at a time, %d KiB pages", page_kib(rig));
    bench_report(rig->bench,
                 (struct row){name.text, samples_median(&ours), "GB/s", "contiguous copy",
                              samples_median(&contiguous), NO_TARGET, 0});
    return KVF_OK;
}

static kvf_status report_short_load(const struct rig *rig)
{
    struct samples times = {0};
    for (uint64_t run = 0; run < SHORT_RUN_FACTOR * rig->bench->run_count; run++) {
        double seconds = 0;
        TRY(rig_load(rig, rig->bench->run_count, SHORT_TOKENS, &seconds));
        samples_add(&times, seconds * 1e3);
    }
    struct path name =
        path_format("GPU load of %d tokens, %d KiB pages", SHORT_TOKENS, page_kib(rig));
    bench_report(rig->bench,
                 (struct row){name.text, samples_median(&times), "ms", NULL, 0, AT_MOST, 2});
    return KVF_OK;
}

static kvf_status measure_alone(struct rig *rig)
{
    struct baseline baseline;
    kvf_status status = baseline_open(rig, &baseline);
    status = status == KVF_OK ? rig_store(rig, 0, rig->setup.token_count, NULL) : status;
    status = status == KVF_OK ? report_way(&baseline, STORING) : status;
    status = status == KVF_OK ? report_way(&baseline, LOADING) : status;
    status = status == KVF_OK ? report_by_layer(&baseline) : status;
    baseline_close(&baseline);
    return status == KVF_OK ? report_short_load(rig) : status;
}

kvf_status bench_gpu(struct bench *bench)
{
    TRY(rig_run(bench, llama_setup(bench, 8, true), measure_alone));
    return rig_run(bench, llama_setup(bench, 1, true), measure_alone);
}

// Transfers back to back, on a thread of their own.
struct traffic {
    const struct rig *rig;
    enum way way;
    uint64_t prompt_number;
    atomic_bool stops;
    kvf_status status;
    uint64_t bytes;
    double seconds;
};

static void *run_traffic(void *argument)
{
    struct traffic *traffic = argument;
    const struct rig *rig = traffic->rig;
    uint64_t start_ns = clock_now_ns();
    traffic->bytes = 0;
    while (traffic->status == KVF_OK && !traffic->stops) {
        traffic->status =
            traffic->way == STORING
                ? rig_store(rig, ++traffic->prompt_number, rig->setup.token_count, NULL)
                : rig_load(rig, traffic->prompt_number, rig->setup.token_count, NULL);
        // The last transfer ran partly after the GEMMs, and does not count.
        if (!traffic->stops) {
            traffic->bytes += rig->kv_bytes;
            traffic->seconds = seconds_since(start_ns);
        }
    }
    return NULL;
}

static kvf_status multiply_beside(struct traffic *traffic, struct gemm_shape shape, double *rate)
{
    pthread_t thread;
    traffic->stops = false;
    TRY(thread_start(&thread, "kvf-traffic", run_traffic, traffic));
    kvf_status status = traffic->rig->bench->gpu->multiply(shape, GEMM_SECONDS, rate);
    traffic->stops = true;
    pthread_join(thread, NULL);
    if (traffic->status != KVF_OK || traffic->bytes == 0) {
        return FAIL(KVF_IO_ERROR, "no transfer beside the GEMMs ended in time (%s): lower --size",
                    kvf_status_name(traffic->status));
    }
    return gpu_result(traffic->rig, status);
}

static kvf_status report_beside(const struct baseline *baseline, struct traffic *traffic,
                                struct gemm_shape shape)
{
    const struct rig *rig = baseline->rig;
    struct samples alone = {0};
    struct samples beside = {0};
    struct samples moved = {0};
    struct samples contiguous = {0};
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        TRY(sample_contiguous(baseline, traffic->way, &contiguous));
    }
    double rate = 0;
    // Until the clocks have settled.
    TRY(gpu_result(rig, rig->bench->gpu->multiply(shape, 2 * GEMM_SECONDS, &rate)));
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        TRY(gpu_result(rig, rig->bench->gpu->multiply(shape, GEMM_SECONDS, &rate)));
        samples_add(&alone, rate);
        TRY(multiply_beside(traffic, shape, &rate));
        samples_add(&beside, rate);
        samples_add(&moved, gigabytes_per_second(traffic->bytes, traffic->seconds));
    }
    const char *way = way_names[traffic->way];
    double target = traffic->way == LOADING && !rig->bench->kv_path ? 0.97 : 0.95;
    struct path name =
        path_format("GEMMs %dx%dx%d beside a %s", shape.rows, shape.columns, shape.depth, way);
    bench_report(rig->bench, (struct row){name.text, samples_median(&beside), "TFLOP/s",
                                          "GEMMs alone", samples_median(&alone), AT_LEAST, target});
    name = path_format("  that %s", way);
    bench_report(rig->bench,
                 (struct row){name.text, samples_median(&moved), "GB/s", "contiguous copy",
                              samples_median(&contiguous), AT_LEAST, 0.7});
    return KVF_OK;
}

static kvf_status measure_beside(struct rig *rig)
{
    // A large square product, and Llama-3.1-8B's MLP on 4,096 tokens.
    static const struct gemm_shape shapes[] = {{8192, 8192, 8192}, {4096, 14336, 4096}};
    struct traffic traffic = {.rig = rig};
    struct baseline baseline;
    kvf_status status = baseline_open(rig, &baseline);
    status = status == KVF_OK ? rig_store(rig, 0, rig->setup.token_count, NULL) : status;
    for (size_t i = 0; i < COUNT_OF(shapes) * WAYS && status == KVF_OK; i++) {
        traffic.way = i % WAYS;
        status = report_beside(&baseline, &traffic, shapes[i / WAYS]);
    }
    baseline_close(&baseline);
    return status == KVF_OK ? rig_verify(rig) : status;
}

kvf_status bench_gemm(struct bench *bench)
{
    return rig_run(bench, llama_setup(bench, 8, true), measure_beside);
}
