// The suite "transport": one process reads another's RAM pool, here or across a real fabric.
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "kvstore/core/pool.h"
#include "tools/bench/bench.h"
#include "tools/bench/transport_node.h"
#include "transport/manners.h"

static const struct {
    const char *name;
    struct read_shape shape;
} figures[] = {
    {"2 MiB pieces", {2 * MIB, false}},
    {"128 KiB pieces", {128 * KIB, false}},
    {"2 MiB, one buffer", {2 * MIB, true}},
};

struct setting {
    struct bench *bench;
    uint8_t *source; // NULL if it is on another machine
    uint8_t *target;
};

static uint64_t word_at(uint64_t index)
{
    return (index + 1) * 0x9E3779B97F4A7C15;
}

static void fill(void *memory, uint64_t size_bytes)
{
    uint64_t *words = memory;
    for (uint64_t i = 0; i < size_bytes / sizeof *words; i++) {
        words[i] = word_at(i);
    }
}

static kvf_status read_and_verify(struct bench_node *node, struct read_shape shape)
{
    const uint64_t *words = memset(node->params.memory, 0, node->params.memory_bytes);
    double seconds = 0;
    TRY(bench_node_read(node, shape, &seconds));
    uint64_t size_bytes = shape.reuses_buffer ? shape.piece_bytes : node->params.memory_bytes;
    for (uint64_t i = 0; i < size_bytes / sizeof *words; i++) {
        if (words[i] != word_at(i)) {
            return FAIL(KVF_CORRUPT, "%s brought wrong bytes", node->lane.text);
        }
    }
    return KVF_OK;
}

struct stream {
    int fd;
    uint8_t *memory;
    uint64_t size_bytes;
    uint64_t span_bytes; // it goes round this much of the memory
};

static bool move_stream(const struct stream *stream, bool sends)
{
    for (uint64_t done = 0; done < stream->size_bytes;) {
        uint64_t at = done % stream->span_bytes;
        size_t size = MIN(stream->span_bytes - at, 2 * MIB);
        ssize_t moved = sends ? send(stream->fd, stream->memory + at, size, MSG_NOSIGNAL)
                              : recv(stream->fd, stream->memory + at, size, 0);
        if (moved <= 0) {
            shutdown(stream->fd, SHUT_RDWR);
            return false;
        }
        done += (uint64_t)moved;
    }
    return true;
}

static void *send_stream(void *stream)
{
    move_stream(stream, true);
    return NULL;
}

static kvf_status time_socket(const struct setting *setting, uint64_t span_bytes, double *seconds)
{
    uint64_t size_bytes = setting->bench->size_bytes;
    struct stream out = {-1, setting->source, size_bytes, span_bytes};
    struct stream in = {socket(AF_INET, SOCK_STREAM, 0), setting->target, size_bytes, span_bytes};
    union socket_address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address.v4;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, &address.any, length) == 0 && listen(listener, 1) == 0 &&
        getsockname(listener, &address.any, &length) == 0 &&
        connect(in.fd, &address.any, length) == 0) {
        out.fd = accept(listener, NULL, NULL);
    }
    pthread_t sender;
    uint64_t start_ns = clock_now_ns();
    bool has_moved =
        out.fd >= 0 && thread_start(&sender, "kvf-stream", send_stream, &out) == KVF_OK;
    if (has_moved) {
        has_moved = move_stream(&in, false);
        pthread_join(sender, NULL);
    }
    *seconds = seconds_since(start_ns);
    int error = errno;
    close_fd(&listener);
    close_fd(&in.fd);
    close_fd(&out.fd);
    return has_moved ? KVF_OK : FAIL(KVF_IO_ERROR, "a socket stream failed: %s", error_text(error));
}

static double time_memcpy(const struct setting *setting, uint64_t span_bytes)
{
    uint64_t start_ns = clock_now_ns();
    for (uint64_t done = 0; done < setting->bench->size_bytes; done += span_bytes) {
        memcpy(setting->target, setting->source, span_bytes);
    }
    return seconds_since(start_ns);
}

static kvf_status measure_figure(const struct setting *setting, struct bench_node *node,
                                 size_t figure)
{
    struct bench *bench = setting->bench;
    struct read_shape shape = figures[figure].shape;
    uint64_t span_bytes = shape.reuses_buffer ? shape.piece_bytes : bench->size_bytes;
    bool is_shared = setting->source && strncmp(node->params.devices, "shm", 3) == 0;
    struct samples rates = {0};
    struct samples limits = {0};
    TRY(read_and_verify(node, shape));
    for (uint64_t run = 0; run < bench->run_count; run++) {
        double seconds = 0;
        TRY(bench_node_read(node, shape, &seconds));
        samples_add(&rates, gigabytes_per_second(bench->size_bytes, seconds));
        if (is_shared) {
            seconds = time_memcpy(setting, span_bytes);
        } else if (setting->source) {
            TRY(time_socket(setting, span_bytes, &seconds));
        }
        samples_add(&limits, gigabytes_per_second(bench->size_bytes, seconds));
    }
    struct path name = path_format("%s, %s", node->lane.text, figures[figure].name);
    struct row row = {.name = name.text, .value = samples_median(&rates), .unit = "GB/s"};
    if (setting->source) {
        row.baseline_name = is_shared ? "memcpy" : "socket stream";
        row.baseline = samples_median(&limits);
    }
    bench_report(bench, row);
    return KVF_OK;
}

static kvf_status measure_link(const struct setting *setting, struct bench_node *node)
{
    for (size_t figure = 0; figure < COUNT_OF(figures); figure++) {
        TRY(measure_figure(setting, node, figure));
    }
    struct samples trips = {0};
    while (trips.count < MAX_SAMPLES) {
        double seconds = 0;
        TRY(bench_node_echo(node, &seconds));
        samples_add(&trips, seconds * 1e6);
    }
    struct path name = path_format("%s, message round trip", node->lane.text);
    bench_report(setting->bench,
                 (struct row){.name = name.text, .value = samples_median(&trips), .unit = "us"});
    return KVF_OK;
}

static kvf_status measure_peer(const struct setting *setting, struct transport_params params,
                               const char *address)
{
    struct bench_node node = {.params = params};
    node.params.memory = setting->target;
    kvf_status status = bench_node_open(&node);
    if (status == KVF_OK) {
        status = bench_node_connect(&node, address);
    }
    if (status == KVF_OK) {
        status = measure_link(setting, &node);
    }
    bench_node_close(&node);
    return status;
}

// Says its address on `parent_fd` and ends with that; with -1 it is an operator's, and stays.
static kvf_status be_peer(struct transport_params params, int parent_fd)
{
    struct bench_node node = {.params = params};
    kvf_status status = bench_node_open(&node);
    if (status == KVF_OK) {
        const char *address = transport_address(node.transport);
        if (parent_fd >= 0) {
            send(parent_fd, address, strlen(address), MSG_NOSIGNAL);
        } else {
            fprintf(stderr, "waiting for `kvferry bench transport --peer %s`; Ctrl-C ends this\n",
                    address);
        }
        bench_node_serve(&node, parent_fd);
    }
    bench_node_close(&node);
    return status;
}

static kvf_status measure_child(const struct setting *setting, struct transport_params params)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot make a socket: %s", error_text(errno));
    }
    private_fd(ends[0]);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PTRACER, getppid()); // for process_vm_readv under Yama
        params.memory = setting->source;
        params.listen_address = "127.0.0.1:0";
        if (be_peer(params, ends[1]) != KVF_OK) {
            fprintf(stderr, "%s\n", kvf_last_error());
        }
        _exit(0);
    }
    close_fd(&ends[1]);
    char address[TRANSPORT_ADDRESS_BYTES] = "";
    kvf_status status = recv(ends[0], address, sizeof address - 1, 0) > 0
                            ? measure_peer(setting, params, address)
                            : FAIL(KVF_IO_ERROR, "the process to read from did not start");
    close_fd(&ends[0]);
    if (child > 0) {
        waitpid(child, NULL, 0);
    }
    return status;
}

static kvf_status measure_here(const struct setting *setting, struct transport_params params)
{
    const char *backends[] = {params.backend ? params.backend : "ucx", "libfabric"};
    const char *devices[] = {params.devices ? params.devices : "lo", "shm"};
    size_t backend_count = params.backend ? 1 : COUNT_OF(backends);
    size_t device_count = params.devices ? 1 : COUNT_OF(devices);
    for (size_t i = 0; i < backend_count; i++) {
        const struct backend *loaded = NULL;
        if (!params.backend && !params.devices &&
            backend_load(backends[i], false, &loaded) != KVF_OK) {
            fprintf(stderr, "skipping %s: %s\n", backends[i], kvf_last_error());
            continue;
        }
        for (size_t lane = 0; lane < device_count; lane++) {
            params.backend = backends[i];
            params.devices = devices[lane];
            TRY(measure_child(setting, params));
        }
    }
    return KVF_OK;
}

// Memory as a store has it, once its pages are all there.
static kvf_status open_pool(struct pool *pool, uint64_t size_bytes)
{
    TRY(pool_open(pool, size_bytes));
    pthread_join(pool->populator, NULL);
    pool->has_populator = false;
    madvise(pool->memory, size_bytes, MADV_DOFORK);
    return KVF_OK;
}

static kvf_status run_with(struct bench *bench, struct pool *source, struct pool *target)
{
    struct transport_params params = bench->transport;
    params.memory_bytes = bench->size_bytes;
    if (!bench->peer_address) {
        TRY(open_pool(source, bench->size_bytes));
        fill(source->memory, bench->size_bytes);
    }
    if (params.listen_address) {
        remove_tree(bench->directory.text); // only a signal ends this
        params.memory = source->memory;
        return be_peer(params, -1);
    }
    TRY(open_pool(target, bench->size_bytes));
    struct setting setting = {bench, source->memory, target->memory};
    return bench->peer_address ? measure_peer(&setting, params, bench->peer_address)
                               : measure_here(&setting, params);
}

kvf_status bench_transport(struct bench *bench)
{
    if (bench->peer_address && bench->transport.listen_address) {
        return FAIL(KVF_INVALID, "give --listen on one machine, and --peer on the other");
    }
    struct pool source = {0};
    struct pool target = {0};
    kvf_status status = run_with(bench, &source, &target);
    pool_close(&source);
    pool_close(&target);
    return status;
}
