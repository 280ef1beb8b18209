// Tries what a store and its clients can use, and says how to get what is lacking.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <liburing.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "kernels/kv/cpu.h"
#include "kernels/kv/cuda_module.h"
#include "tools/commands.h"
#include "tools/commands/remote.h"

enum verdict {
    VERDICT_OK,
    VERDICT_NOTE,
    VERDICT_FAULT
};

static const char *const verdict_names[] = {"ok", "note", "fault"};

struct doctor_options {
    const char *socket_path;
    struct text_list disks;
    bool json;
};

static const struct flag flags[] = {
    {"socket", OPTION_TEXT, offsetof(struct doctor_options, socket_path), "PATH",
     "try this store too"},
    {"disk", OPTION_LIST, offsetof(struct doctor_options, disks), "DIR", "try this directory too"},
    {"json", OPTION_SWITCH, offsetof(struct doctor_options, json), NULL,
     "print the findings as JSON"},
    {0},
};

struct findings {
    json_t *list; // NULL to print them as they come
    uint32_t fault_count;
};

PRINTF_LIKE(5)
static void find(struct findings *findings, enum verdict verdict, const char *topic,
                 const char *remedy, const char *format, ...)
{
    char raw[PATH_MAX];
    char text[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    escape_controls(raw, text, sizeof text);
    remedy = verdict == VERDICT_OK ? NULL : remedy;
    findings->fault_count += verdict == VERDICT_FAULT;
    if (findings->list) {
        json_array_append_new(findings->list,
                              json_pack("{ss ss so? ss?}", "topic", topic, "verdict",
                                        verdict_names[verdict], "finding", json_string(text),
                                        "remedy", remedy));
        return;
    }
    printf("%-5s %-10s %s\n", verdict_names[verdict], topic, text);
    if (remedy) {
        printf("%16s -> %s\n", "", remedy);
    }
}

static void examine_memory(struct findings *findings)
{
    find(findings, VERDICT_OK, "processor", NULL, "%u usable, with the %s kernels",
         machine_processor_count(), kv_cpu_kernel(0)->name);
    int fd = memfd_create("kvferry-doctor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) {
        find(findings, VERDICT_FAULT, "memory", "allow memfd_create in the seccomp profile",
             "memfd_create fails: %s", error_text(errno));
        return;
    }
    close(fd);
    int node_count = __builtin_popcountll(machine_numa_nodes());
    find(findings, VERDICT_OK, "memory", NULL, "%s, in %d NUMA node%s",
         format_size(machine_memory_bytes()).text, MAX(node_count, 1), node_count > 1 ? "s" : "");

    char text[128] = "";
    read_text_file("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", text, sizeof text);
    uint64_t reserved_bytes = strtoull(text, NULL, 10) * 2 * MIB;
    bool is_transparent = machine_allows_huge_pages();
    find(findings, reserved_bytes > 0 || is_transparent ? VERDICT_OK : VERDICT_NOTE, "huge pages",
         "for faster disk reads: in /sys/kernel/mm/transparent_hugepage, set enabled to madvise "
         "and shmem_enabled to advise",
         "%s reserved and free; transparent ones are %s", format_size(reserved_bytes).text,
         is_transparent ? "allowed" : "forbidden");
}

static void examine_kernel(struct findings *findings)
{
    struct io_uring ring;
    int error = -io_uring_queue_init(64, &ring, 0);
    if (error == 0) {
        io_uring_queue_exit(&ring);
    }
    find(findings, error == 0 ? VERDICT_OK : VERDICT_NOTE, "io_uring",
         error == ENOMEM
             ? "raise the memlock limit: ulimit -l 8192"
             : "allow io_uring_* in the seccomp profile, and set kernel.io_uring_disabled=0",
         "%s%s", error == 0 ? "available" : "refused, so the disk tier uses threads: ",
         error == 0 ? "" : error_text(error));

    int fd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    find(findings, fd >= 0 ? VERDICT_OK : VERDICT_NOTE, "pidfd",
         "use Linux 5.3 or later, and allow pidfd_open", "%s",
         fd >= 0 ? "available"
                 : "missing, so the RAM of a killed client's transfers is freed 5 s later");
    if (fd >= 0) {
        close(fd);
    }
}

static void examine_link(struct findings *findings, const struct kv_cuda_device *device)
{
    static const char *const names[] = {"current_link_width", "max_link_width", "max_link_speed"};
    char texts[COUNT_OF(names)][32];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct path path = path_format("/sys/bus/pci/devices/%s/%s", device->bus_id, names[i]);
        if (!read_text_file(path.text, texts[i], sizeof texts[i])) {
            return;
        }
        texts[i][strcspn(texts[i], "\n")] = '\0';
    }
    find(findings, strcmp(texts[0], texts[1]) == 0 ? VERDICT_OK : VERDICT_NOTE, "PCIe",
         "loads run at the speed of this link: move the card to a wider slot",
         "%s of %s lanes, up to %s", texts[0], texts[1], texts[2]);
}

static void examine_gpus(struct findings *findings)
{
    const struct kv_cuda *cuda = NULL;
    int count = 0;
    if (module_load("cuda", (const void **)&cuda) != KVF_OK) {
        find(findings, VERDICT_NOTE, "GPU",
             "for KV on a GPU, install NVIDIA's driver, and build with nvcc on PATH", "%s",
             kvf_last_error());
    } else if (cuda->count_devices(&count) != KVF_OK) {
        find(findings, VERDICT_NOTE, "GPU",
             "see that nvidia-smi works here, with a driver as new as the CUDA toolkit", "%s",
             cuda->last_error());
    }
    for (int i = 0; i < count; i++) {
        struct kv_cuda_device device;
        if (cuda->describe(i, &device) != KVF_OK) {
            find(findings, VERDICT_FAULT, "GPU", "see nvidia-smi", "%d: %s", i, cuda->last_error());
            continue;
        }
        find(findings, device.has_kernels ? VERDICT_OK : VERDICT_FAULT, "GPU",
             "this build has no kernels for it: build again with CUDAARCHS=native", "%d: %s, %s", i,
             device.name, format_size(device.memory_bytes).text);
        examine_link(findings, &device);
    }
}

static void examine_disk(struct findings *findings, const char *path)
{
    // The store would create it, so what counts is the nearest directory that exists.
    struct path existing = path_format("%s", path);
    while (access(existing.text, F_OK) != 0 && errno == ENOENT && strcmp(existing.text, ".") != 0) {
        existing = path_parent(existing.text);
    }
    struct path probe = path_format("%s/.kvferry-doctor-XXXXXX", existing.text);
    int fd = mkostemp(probe.text, O_CLOEXEC);
    if (fd < 0) {
        find(findings, VERDICT_FAULT, "disk", "name a directory that this user can write to",
             "%s: %s", path, error_text(errno));
        return;
    }
    unlink(probe.text);
    struct statvfs space = {0};
    fstatvfs(fd, &space);
    bool has_direct_io = fcntl(fd, F_SETFL, O_DIRECT) == 0;
    bool has_fallocate = fallocate(fd, 0, 0, 4096) == 0;
    close(fd);
    find(findings, has_direct_io && has_fallocate ? VERDICT_OK : VERDICT_NOTE, "disk",
         "use ext4 or XFS on a local drive; in a container, mount a volume",
         "%s: %s free, %s O_DIRECT, %s preallocation", path,
         format_size(space.f_bavail * space.f_frsize).text, has_direct_io ? "with" : "no",
         has_fallocate ? "with" : "no");
}

static void examine_store(struct findings *findings, const char *socket_path)
{
    kvf_client *client = NULL;
    json_t *stat = NULL;
    if (remote_open(socket_path, &client) != KVF_OK || remote_stat(client, &stat) != KVF_OK) {
        find(findings, VERDICT_FAULT, "store",
             "start `kvferry store` there, as this user or with --socket-group", "%s",
             kvf_last_error());
    } else {
        find(findings, VERDICT_OK, "store", NULL, "kvferry %s answers at %s",
             stat_text(stat, "version"), socket_path);
    }
    size_t index = 0;
    const json_t *drive = NULL;
    json_array_foreach(json_object_get(stat, "drives"), index, drive) {
        if (!json_is_true(json_object_get(drive, "up"))) {
            find(findings, VERDICT_FAULT, "store",
                 "its log has the cause; mend that, and restart it", "it has given up the drive %s",
                 stat_text(drive, "path"));
        }
    }
    json_decref(stat);
    kvf_client_close(client);
}

static kvf_status examine(const struct doctor_options *options)
{
    struct findings findings = {options->json ? json_array() : NULL, 0};
    examine_memory(&findings);
    examine_kernel(&findings);
    examine_gpus(&findings);
    for (size_t i = 0; i < options->disks.count; i++) {
        examine_disk(&findings, options->disks.items[i]);
    }
    if (options->socket_path) {
        examine_store(&findings, options->socket_path);
    }
    if (findings.list) {
        json_dumpf(findings.list, stdout, JSON_INDENT(2));
        printf("\n");
        json_decref(findings.list);
    }
    return findings.fault_count == 0
               ? KVF_OK
               : FAIL(KVF_UNSUPPORTED, "faults found: %" PRIu32, findings.fault_count);
}

static kvf_status run_doctor(const char *const *arguments)
{
    struct doctor_options options = {0};
    kvf_status status = options_parse(flags, arguments, &options, NULL);
    status = status == KVF_OK ? examine(&options) : status;
    free(options.disks.storage);
    return status;
}

const struct command doctor_command = {
    "doctor",
    "[--disk DIR ...] [--socket PATH] [--json]",
    "Show what this machine offers, and how to mend what it lacks",
    flags,
    "A note is something that kvferry works without; a fault is not, and makes the exit status "
    "1.\n",
    run_doctor,
};
