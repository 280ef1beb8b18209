// The suite "disk": from the disk tier into pages, beside plain reads of the same file.
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "tools/bench/rig.h"
#include "tools/commands/remote.h"

// Loaded in turn through a RAM tier that holds little more than one, so none is ever in RAM.
enum {
    PROMPT_COUNT = 3,
    READ_BYTES = 1 << 20,
    READS_IN_FLIGHT = 32
};

struct reader {
    struct io_uring ring;
    int fd;
    uint8_t *memory;
};

static kvf_status read_plainly(struct reader *reader, uint64_t offset, uint64_t size)
{
    uint64_t asked = 0;
    int error = 0;
    for (uint32_t in_flight = 0; in_flight > 0 || (asked < size && error == 0);) {
        for (; in_flight < READS_IN_FLIGHT && asked < size && error == 0;
             in_flight++, asked += READ_BYTES) {
            io_uring_prep_read(io_uring_get_sqe(&reader->ring), reader->fd, reader->memory + asked,
                               READ_BYTES, offset + asked);
        }
        io_uring_submit_and_wait(&reader->ring, 1);
        for (struct io_uring_cqe *event; io_uring_peek_cqe(&reader->ring, &event) == 0;
             in_flight--) {
            error = event->res == READ_BYTES ? error : MAX(-event->res, EIO);
            io_uring_cqe_seen(&reader->ring, event);
        }
    }
    return error == 0 ? KVF_OK : FAIL(KVF_IO_ERROR, "a plain read failed: %s", error_text(error));
}

static kvf_status check_all_came_from_disk(const struct rig *rig)
{
    json_t *stat = NULL;
    TRY(remote_stat(rig->client, &stat));
    uint64_t ram_hits = stat_number(stat, "hits", "ram");
    json_decref(stat);
    return ram_hits == 0 ? KVF_OK
                         : FAIL(KVF_IO_ERROR, "some chunks came from RAM, so the figure is void");
}

// Of a prompt. A coded value has more than 11 bits.
static uint64_t least_stored_bytes(const struct bench *bench)
{
    return bench->kv_path ? bench->size_bytes / 16 * 11 : bench->size_bytes;
}

static kvf_status compare(const struct rig *rig, struct reader *reader)
{
    struct samples ours = {0};
    struct samples plain = {0};
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        double seconds = 0;
        TRY(rig_load(rig, run % PROMPT_COUNT, rig->setup.token_count, &seconds));
        samples_add(&ours, gigabytes_per_second(rig->kv_bytes, seconds));
        // Not the stretch just read, which a drive's own cache might still have.
        uint64_t stretch_bytes = least_stored_bytes(rig->bench);
        uint64_t start_ns = clock_now_ns();
        TRY(read_plainly(reader, (run + 2) % PROMPT_COUNT * stretch_bytes, stretch_bytes));
        samples_add(&plain, gigabytes_per_second(stretch_bytes, seconds_since(start_ns)));
    }
    TRY(rig_verify(rig));
    TRY(check_all_came_from_disk(rig));
    bench_report(rig->bench,
                 (struct row){rig->setup.on_gpu ? "disk to GPU pages" : "disk to host pages",
                              samples_median(&ours), "GB/s", "io_uring O_DIRECT",
                              samples_median(&plain), AT_LEAST, 0.9});
    return KVF_OK;
}

static kvf_status measure(struct rig *rig)
{
    for (uint64_t number = 0; number < PROMPT_COUNT; number++) {
        TRY(rig_store(rig, number, rig->setup.token_count, NULL));
        TRY(kvf_client_flush(rig->client, RIG_TIMEOUT_MS));
    }
    struct reader reader;
    int error = -io_uring_queue_init(READS_IN_FLIGHT, &reader.ring, 0);
    if (error != 0) {
        return FAIL(KVF_UNSUPPORTED, "the baseline needs io_uring: %s", error_text(error));
    }
    reader.memory = aligned_alloc(4096, rig->kv_bytes);
    reader.fd =
        open(path_format("%s/data", rig->disk_path.text).text, O_RDONLY | O_DIRECT | O_CLOEXEC);
    kvf_status status = KVF_OK;
    if (reader.fd < 0 || !reader.memory) {
        status =
            FAIL(KVF_UNSUPPORTED, "the baseline needs O_DIRECT in --dir: %s", error_text(errno));
    } else {
        memset(reader.memory, 1, rig->kv_bytes);
        status = compare(rig, &reader);
    }
    io_uring_queue_exit(&reader.ring);
    if (reader.fd >= 0) {
        close(reader.fd);
    }
    free(reader.memory);
    return status;
}

kvf_status bench_disk(struct bench *bench)
{
    for (int on_gpu = bench->gpu != NULL; on_gpu >= 0; on_gpu--) {
        struct rig_setup setup = llama_setup(bench, 8, on_gpu);
        setup.ram_bytes = least_stored_bytes(bench) / 4 * 5;
        setup.disk_bytes = (PROMPT_COUNT + 1) * bench->size_bytes;
        TRY(rig_run(bench, setup, measure));
    }
    return KVF_OK;
}
