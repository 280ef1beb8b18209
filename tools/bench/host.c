// The suite "host": between pages in host memory and the RAM tier.
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "tools/bench/rig.h"

struct share {
    pthread_t thread;
    uint8_t *target;
    const uint8_t *source;
    size_t size_bytes;
};

static void *copy_share(void *argument)
{
    const struct share *share = argument;
    memcpy(share->target, share->source, share->size_bytes);
    return NULL;
}

static kvf_status sample_memcpy(const struct rig *rig, uint8_t *target, struct samples *rates)
{
    struct share shares[MAX_COPY_THREADS];
    size_t size = rig->kv_bytes / rig->bench->thread_count;
    size_t started = 0;
    kvf_status status = KVF_OK;
    uint64_t start_ns = clock_now_ns();
    while (started < rig->bench->thread_count && status == KVF_OK) {
        struct share *share = &shares[started];
        *share = (struct share){.target = target + started * size,
                                .source = rig->memory + started * size,
                                .size_bytes = size};
        status = thread_start(&share->thread, "kvf-memcpy", copy_share, share);
        started += status == KVF_OK;
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(shares[i].thread, NULL);
    }
    samples_add(rates, gigabytes_per_second(rig->kv_bytes, seconds_since(start_ns)));
    return status;
}

static kvf_status compare_with_memcpy(const struct rig *rig, uint8_t *target)
{
    struct samples stores = {0};
    struct samples loads = {0};
    struct samples copies = {0};
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        double seconds = 0;
        TRY(rig_store(rig, run, rig->setup.token_count, &seconds));
        samples_add(&stores, gigabytes_per_second(rig->kv_bytes, seconds));
        TRY(rig_load(rig, run, rig->setup.token_count, &seconds));
        samples_add(&loads, gigabytes_per_second(rig->kv_bytes, seconds));
        TRY(sample_memcpy(rig, target, &copies));
    }
    TRY(rig_verify(rig));
    struct path baseline = path_format("memcpy, %d threads", (int)rig->bench->thread_count);
    bench_report(rig->bench, (struct row){"host store, 32 KiB pages", samples_median(&stores),
                                          "GB/s", baseline.text, samples_median(&copies),
                                          rig->bench->kv_path ? NO_TARGET : AT_LEAST, 0.6});
    bench_report(rig->bench, (struct row){"host load, 32 KiB pages", samples_median(&loads), "GB/s",
                                          baseline.text, samples_median(&copies), NO_TARGET, 0});
    return KVF_OK;
}

static kvf_status measure(struct rig *rig)
{
    uint8_t *target = aligned_alloc(4096, rig->kv_bytes);
    if (!target) {
        return FAIL_NO_MEMORY();
    }
    memset(target, 1, rig->kv_bytes);
    kvf_status status = compare_with_memcpy(rig, target);
    free(target);
    return status;
}

kvf_status bench_host(struct bench *bench)
{
    return rig_run(bench, llama_setup(bench, 8, false), measure);
}
