// The CPU as a device: its memory, its threads and its table.
#include "kernels/model/cpu/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/files.h"
#include "base/machine.h"
#include "base/status.h"

enum {
    ALIGNMENT = 256,
    HUGE_PAGE_BYTES = 2 << 20,
    MAX_THREADS = 1024,
};

struct allocation {
    struct allocation *next;
    _Alignas(ALIGNMENT) char memory[];
};

const struct cpu_loops *cpu_loops(size_t index)
{
    const struct cpu_loops *usable[3];
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) {
        usable[count++] = &cpu_loops_avx512;
    }
    // F16C is older than both, and not every compiler can ask for it.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        usable[count++] = &cpu_loops_avx2;
    }
#endif
    usable[count++] = &cpu_loops_portable;
    return index < count ? usable[index] : NULL;
}

kvf_status cpu_allocate(struct device *device, uint64_t size_bytes, void **memory)
{
    void *start = NULL;
    if (size_bytes > machine_memory_bytes() ||
        posix_memalign(&start, ALIGNMENT, sizeof(struct allocation) + size_bytes) != 0) {
        return FAIL(KVF_NO_MEMORY, "cannot allocate %" PRIu64 " bytes of memory", size_bytes);
    }
    // Blocks of KV are scattered, and with small pages most of them would miss in the TLB.
    size_t skipped = round_up((uintptr_t)start, HUGE_PAGE_BYTES) - (uintptr_t)start;
    if (size_bytes >= skipped + HUGE_PAGE_BYTES) {
        madvise((char *)start + skipped, round_down(size_bytes - skipped, HUGE_PAGE_BYTES),
                MADV_HUGEPAGE);
    }
    struct allocation *allocation = start;
    allocation->next = device->allocations;
    device->allocations = allocation;
    device->allocated_bytes += size_bytes;
    *memory = allocation->memory;
    return KVF_OK;
}

static void close_device(struct device *device)
{
    if (!device) {
        return;
    }
    thread_pool_close(device->pool);
    while (device->allocations) {
        struct allocation *allocation = device->allocations;
        device->allocations = allocation->next;
        free(allocation);
    }
    free(device);
}

static kvf_status set_up(struct device *device)
{
    const struct device_params *params = &device->params;
    size_t most = MAX(cpu_linear_scratch_bytes(), cpu_attention_scratch_bytes());
    most = MAX(most, cpu_absorb_scratch_bytes());
    most = MAX(most, cpu_sample_scratch_bytes(params->vocabulary_size));
    device->scratch_bytes = round_up(most, ALIGNMENT);
    TRY(cpu_allocate(device, params->thread_count * device->scratch_bytes,
                     (void **)&device->scratch));
    TRY(cpu_allocate(device, sizeof(float) * params->max_draws * params->max_width,
                     (void **)&device->gathered));
    if (params->thread_count > 1) {
        TRY(cpu_allocate(device, cpu_tile_results_bytes(params), (void **)&device->tile_results));
    }
    TRY(cpu_experts_open(device));
    return thread_pool_open("kvf-compute", params->thread_count, &device->pool);
}

kvf_status cpu_open_with(const struct cpu_loops *loops, const struct device_params *params,
                         struct device **opened)
{
    if (params->head_dim > MAX_KEY_DIM || params->head_dim % WIDTH_MULTIPLE != 0) {
        return FAIL(KVF_UNSUPPORTED, "a head size of %u is not a multiple of %d up to %d",
                    params->head_dim, WIDTH_MULTIPLE, MAX_KEY_DIM);
    }
    if (params->thread_count > MAX_THREADS) {
        return FAIL(KVF_INVALID, "%u threads are more than the limit of %d", params->thread_count,
                    MAX_THREADS);
    }
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        return FAIL_NO_MEMORY();
    }
    device->params = *params;
    device->loops = loops;
    if (params->thread_count == 0) {
        device->params.thread_count = machine_processor_count();
    }
    kvf_status status = set_up(device);
    if (status != KVF_OK) {
        close_device(device);
        return status;
    }
    *opened = device;
    return KVF_OK;
}

static kvf_status open_device(const struct device_params *params, struct device **device)
{
    return cpu_open_with(cpu_loops(0), params, device);
}

static uint64_t available_bytes(void)
{
    static const char label[] = "MemAvailable:";
    char text[4096];
    const char *line =
        read_text_file("/proc/meminfo", text, sizeof text) ? strstr(text, label) : NULL;
    return line ? strtoull(line + strlen(label), NULL, 10) * KIB : UINT64_MAX;
}

static void describe(struct device *device, struct device_facts *facts)
{
    uint64_t limit = machine_memory_bytes();
    uint64_t available = available_bytes();
    *facts = (struct device_facts){
        .memory = KVF_MEMORY_HOST,
        .activation_dtype = DTYPE_FLOAT32,
        .device_count = 1,
        .free_bytes = MIN(available, limit - MIN(limit, device->allocated_bytes)),
    };
    uint32_t threads = device->params.thread_count;
    snprintf(facts->name, sizeof facts->name, "CPU (%s, %u thread%s)", device->loops->name, threads,
             threads == 1 ? "" : "s");
}

static void copy(struct device *device, void *to, const void *from, uint64_t size_bytes)
{
    (void)device;
    if (size_bytes > 0) {
        memcpy(to, from, size_bytes);
    }
}

static void copy_rows(struct device *device, struct row_copy rows)
{
    for (size_t row = 0; row < rows.row_count; row++) {
        copy(device, (char *)rows.to + row * rows.to_stride,
             (const char *)rows.from + row * rows.from_stride, rows.row_bytes);
    }
}

static void run_foreign(struct device *device, foreign_work *work, const void *arguments,
                        size_t argument_bytes)
{
    (void)argument_bytes;
    const char *failure = *device->failure ? NULL : work(arguments, NULL);
    if (failure) {
        snprintf(device->failure, sizeof device->failure, "%s", failure);
    }
}

static void set_mark(struct device *device, uint32_t mark)
{
    (void)device;
    ASSERT(mark < MARK_COUNT);
}

// Nothing is ever queued, and only foreign work can fail.
static kvf_status wait_for_mark(struct device *device, uint32_t mark)
{
    ASSERT(mark < MARK_COUNT);
    return *device->failure ? FAIL(KVF_DEVICE_ERROR, "%s", device->failure) : KVF_OK;
}

const struct model_ops *model_ops_for_cpu(void)
{
    static const struct model_ops ops = {
        .header = {KVF_VERSION},
        .last_error = kvf_last_error,
        .open = open_device,
        .close = close_device,
        .describe = describe,
        .allocate = cpu_allocate,
        .allocate_host = cpu_allocate,
        .upload = copy,
        .download = copy,
        .copy_rows = copy_rows,
        .queue = run_foreign,
        .weight_create = cpu_weight_create,
        .mark = set_mark,
        .wait = wait_for_mark,
        .embed = cpu_embed,
        .rope_angles = cpu_rope_angles,
        .add_norm = cpu_add_norm,
        .linear = cpu_linear,
        .rope_write = cpu_rope_write,
        .latent_write = cpu_latent_write,
        .absorb_queries = cpu_absorb_queries,
        .expand_values = cpu_expand_values,
        .attend = cpu_attend,
        .attend_turn = cpu_attend_turn,
        .experts_create = cpu_experts_create,
        .add_experts = cpu_add_experts,
        .gate = cpu_gate,
        .logits = cpu_logits,
        .sample = cpu_sample,
    };
    return &ops;
}
