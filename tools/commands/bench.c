#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/status.h"
#include "kernels/kv/cpu.h"
#include "kernels/kv/cuda_module.h"
#include "tools/bench/bench.h"
#include "tools/commands.h"
#include "tools/commands/flags.h"

#define FIELD(name) offsetof(struct bench, name)

static const struct flag flags[] = {
    {"bench/dir", OPTION_TEXT, FIELD(parent_directory), "DIR",
     "on the drive to measure (default: /var/tmp)"},
    {"bench/size", OPTION_SIZE, FIELD(size_bytes), "SIZE", "KV moved in each run (default: 1GiB)"},
    {"bench/runs", OPTION_COUNT, FIELD(run_count), "N",
     "a figure is the median of this many (default: 9)"},
    {"bench/threads", OPTION_COUNT, FIELD(thread_count), "N",
     "that copy host pages (default: at most 8)"},
    {"bench/chunks", OPTION_COUNT, FIELD(chunk_count), "N",
     "in the index suite (default: 1000000)"},
    {"bench/shards", OPTION_COUNT, FIELD(shard_count), "N", "in each of those chunks (default: 2)"},
    {"bench/trace", OPTION_TEXT, FIELD(trace_path), "FILE",
     "for the peers suite, in Mooncake's format"},
    {"bench/kv", OPTION_TEXT, FIELD(kv_path), "FILE",
     "compress, and move the real KV that kvferry.bench_compression saved"},
    {"bench/listen", OPTION_TEXT, FIELD(transport.listen_address), "HOST:PORT",
     "in the transport suite: be the node that is read"},
    {"bench/peer", OPTION_TEXT, FIELD(peer_address), "HOST:PORT", "read from that node"},
    {"key-file", OPTION_TEXT, FIELD(transport.key_file), "FILE", "the two nodes' cluster key"},
    {"transport", OPTION_TEXT, FIELD(transport.backend), "NAME", "only ucx, or only libfabric"},
    {"net-devices", OPTION_TEXT, FIELD(transport.devices), "NAME,...",
     "RDMA cards, network interfaces, or shm"},
    {"no-tcp", OPTION_SWITCH, FIELD(transport.refuses_tcp), NULL, "fail rather than read over TCP"},
    {"json", OPTION_SWITCH, FIELD(json), NULL, "print the figures as JSON"},
    {0},
};

static const struct suite {
    const char *name;
    kvf_status (*run)(struct bench *bench);
    bool needs_gpu;
} suites[] = {
    {"gpu", bench_gpu, true},
    {"gemm", bench_gemm, true},
    {"attention", bench_attention, true},
    {"layouts", bench_layouts, false},
    {"host", bench_host, false},
    {"disk", bench_disk, false},
    {"lookup", bench_lookup, false},
    {"index", bench_index, false},
    {"peers", bench_peers, false},
    {"transport", bench_transport, false},
};

// Without one, kvf_last_error says why.
static const struct gpu_tools *find_gpu(struct kv_cuda_device *device)
{
    const struct kv_cuda *cuda = NULL;
    const struct gpu_tools *tools = NULL;
    if (module_load("cuda", (const void **)&cuda) != KVF_OK) {
        return NULL;
    }
    if (cuda->describe(0, device) != KVF_OK) {
        set_last_error("%s", cuda->last_error());
        return NULL;
    }
    return module_load("bench_cuda", (const void **)&tools) == KVF_OK ? tools : NULL;
}

static kvf_status choose_suites(const struct text_list *names, bool *chosen)
{
    for (size_t i = 0; i < COUNT_OF(suites); i++) {
        chosen[i] = names->count == 0;
    }
    for (size_t name = 0; name < names->count; name++) {
        size_t i = 0;
        while (i < COUNT_OF(suites) && strcmp(suites[i].name, names->items[name]) != 0) {
            i++;
        }
        if (i == COUNT_OF(suites)) {
            return FAIL(KVF_INVALID, "there is no suite '%s': see `kvferry bench --help`",
                        names->items[name]);
        }
        chosen[i] = true;
    }
    return KVF_OK;
}

static kvf_status check_flags(const struct bench *bench)
{
    if (bench->size_bytes % (64 * MIB) != 0 || bench->size_bytes > 64 * GIB) {
        return FAIL(KVF_INVALID, "--size must be a multiple of 64MiB, up to 64GiB");
    }
    TRY(check_range("runs", bench->run_count, 1, MAX_RUN_COUNT));
    TRY(check_range("threads", bench->thread_count, 1, MAX_COPY_THREADS));
    TRY(check_range("chunks", bench->chunk_count, 1, 16000000));
    return check_range("shards", bench->shard_count, 1, 64);
}

static kvf_status run_suites(struct bench *bench, const bool *chosen, bool all_are_required)
{
    struct kv_cuda_device device = {.name = "none"};
    bench->gpu = find_gpu(&device);
    struct path no_gpu = path_format("%s", bench->gpu ? "" : kvf_last_error());
    if (!bench->json) {
        printf("GPU: %s; %u processors, %s\n\n%-44s %16s %-18s %8s %6s  %s\n", device.name,
               machine_processor_count(), kv_cpu_kernel(0)->name, "figure", "", "baseline", "",
               "ratio", "target");
    }
    for (size_t i = 0; i < COUNT_OF(suites); i++) {
        if (chosen[i] && suites[i].needs_gpu && !bench->gpu) {
            if (all_are_required) {
                return FAIL(KVF_UNSUPPORTED, "%s needs a GPU: %s", suites[i].name, no_gpu.text);
            }
            fprintf(stderr, "skipping %s, which needs a GPU: %s\n", suites[i].name, no_gpu.text);
        } else if (chosen[i]) {
            TRY(suites[i].run(bench));
        }
    }
    if (bench->json) {
        json_t *root =
            json_pack("{ss ss? si ss sO}", "version", kvf_version(), "gpu",
                      bench->gpu ? device.name : NULL, "processors", (int)machine_processor_count(),
                      "cpu_kernels", kv_cpu_kernel(0)->name, "figures", bench->rows);
        json_dumpf(root, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(5));
        printf("\n");
        json_decref(root);
    }
    return KVF_OK;
}

// A store that a suite starts would read them, and take a real one's drives or join its cluster.
static void unset_flag_variables(void)
{
    for (char **entry = environ; *entry;) {
        struct path name = path_format("%.*s", (int)strcspn(*entry, "="), *entry);
        bool is_ours = strncmp(name.text, "KVFERRY_", strlen("KVFERRY_")) == 0;
        if (is_ours && strcmp(name.text, "KVFERRY_LOG_LEVEL") != 0 && getenv(name.text)) {
            unsetenv(name.text);
            entry = environ;
        } else {
            entry++;
        }
    }
}

static kvf_status run_bench(const char *const *arguments)
{
    if (arguments[0] && strcmp(arguments[0], "serve") == 0) {
        return bench_serve_command.run(arguments + 1);
    }
    uint32_t processors = machine_processor_count();
    struct bench bench = {.parent_directory = "/var/tmp",
                          .size_bytes = GIB,
                          .run_count = 9,
                          .thread_count = MIN(processors, 8),
                          .chunk_count = 1000000,
                          .shard_count = 2};
    struct text_list names = {0};
    bool chosen[COUNT_OF(suites)];
    TRY(options_parse(flags, arguments, &bench, &names));
    TRY(check_flags(&bench));
    TRY(choose_suites(&names, chosen));
    if ((bench.transport.listen_address || bench.peer_address) &&
        (names.count != 1 || strcmp(names.items[0], "transport") != 0)) {
        return FAIL(KVF_INVALID, "--listen and --peer are for `kvferry bench transport` alone");
    }
    unset_flag_variables();
    bench.directory = path_format("%s/kvferry-bench-XXXXXX", bench.parent_directory);
    if (!mkdtemp(bench.directory.text)) {
        return FAIL(KVF_IO_ERROR, "cannot make a directory in %s: %s", bench.parent_directory,
                    error_text(errno));
    }
    bench.rows = json_array();
    kvf_status status = run_suites(&bench, chosen, names.count > 0);
    json_decref(bench.rows);
    remove_tree(bench.directory.text);
    return status;
}

const struct command bench_command = {
    "bench",
    "[SUITE...] [FLAGS]",
    "Measure this machine, each figure beside its baseline",
    flags,
    "Suites, all by default: gpu, gemm (GEMMs beside transfers), attention (the engine's),\n"
    "layouts, host, disk, lookup, index, peers, transport. Each starts what it measures.\n"
    "`index` needs about 12 GiB in --dir, and `attention` 12 GiB on the GPU.\n"
    "To check a fabric, run `transport` with --listen on one machine and --peer on another.\n"
    "`kvferry bench serve --url URL` loads an OpenAI-compatible server, and has its own flags.\n",
    run_bench,
};
