// The suite "index": its memory, and the time to open it. Neither depends on the size of the KV, so
// that is tiny.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "tools/bench/rig.h"
#include "tools/commands/remote.h"

enum {
    PROMPT_CHUNKS = 64,
    CHUNK_BUDGET_BYTES = 256,
    SHARD_BUDGET_BYTES = 32,
};

// The store's private memory: not the pool, and not the index file's pages in the page cache.
static kvf_status read_private_bytes(pid_t store, uint64_t *bytes)
{
    char text[4096];
    bool is_read = read_text_file(path_format("/proc/%d/status", store).text, text, sizeof text);
    const char *line = is_read ? strstr(text, "RssAnon:") : NULL;
    if (!line) {
        return FAIL(KVF_UNSUPPORTED, "/proc does not show the store's memory");
    }
    *bytes = strtoull(line + strlen("RssAnon:"), NULL, 10) * KIB;
    return KVF_OK;
}

static kvf_status fill_store(const struct rig *rig)
{
    uint64_t count = rig->bench->chunk_count;
    for (uint64_t done = 0; done < count; done += PROMPT_CHUNKS) {
        TRY(rig_store(rig, done,
                      (uint32_t)MIN(PROMPT_CHUNKS, count - done) * rig->setup.chunk_tokens, NULL));
    }
    return kvf_client_flush(rig->client, RIG_TIMEOUT_MS);
}

static kvf_status sample_open(struct rig *rig, bool cold, struct samples *times)
{
    TRY(rig_stop_store(rig));
    int fd =
        cold ? open(path_format("%s/index", rig->disk_path.text).text, O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0) {
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
        close(fd);
    }
    uint64_t start_ns = clock_now_ns();
    TRY(rig_start_store(rig));
    samples_add(times, seconds_since(start_ns));
    return KVF_OK;
}

static kvf_status check_all_came_back(const struct rig *rig)
{
    kvf_client *client = NULL;
    json_t *stat = NULL;
    TRY(remote_open(rig->socket_path.text, &client));
    kvf_status status = remote_stat(client, &stat);
    bool is_whole =
        stat_number(stat, "shards", NULL) == rig->bench->chunk_count * rig->bench->shard_count;
    json_decref(stat);
    kvf_client_close(client);
    TRY(status);
    return is_whole ? KVF_OK : FAIL(KVF_MISS, "the store opened without some of its chunks");
}

static kvf_status measure_index(struct rig *rig)
{
    struct bench *bench = rig->bench;
    uint64_t empty_bytes = 0;
    uint64_t full_bytes = 0;
    uint64_t reopened_bytes = 0;
    TRY(read_private_bytes(rig->store, &empty_bytes));
    TRY(fill_store(rig));
    TRY(read_private_bytes(rig->store, &full_bytes));
    kvf_pages_free(rig->pages);
    kvf_client_close(rig->client);
    rig->pages = NULL;
    rig->client = NULL;

    struct samples times[2] = {0};
    for (uint64_t run = 0; run < 2 * MIN(bench->run_count, 3); run++) {
        TRY(sample_open(rig, run % 2, &times[run % 2]));
    }
    TRY(read_private_bytes(rig->store, &reopened_bytes));
    TRY(check_all_came_back(rig));
    double chunk_bytes = ((double)MAX(full_bytes, reopened_bytes) - (double)empty_bytes) /
                         (double)bench->chunk_count;
    double budget_bytes = (double)(CHUNK_BUDGET_BYTES + SHARD_BUDGET_BYTES * bench->shard_count);
    struct path name = path_format("index memory a chunk of %d shards", (int)bench->shard_count);
    bench_report(bench,
                 (struct row){name.text, chunk_bytes, "bytes", NULL, 0, AT_MOST, budget_bytes});
    for (int cold = 0; cold < 2; cold++) {
        name = path_format("opening %d chunks, index %s", (int)bench->chunk_count,
                           cold ? "on disk" : "in page cache");
        bench_report(
            bench, (struct row){name.text, samples_median(&times[cold]), "s", NULL, 0, AT_MOST, 2});
    }
    return KVF_OK;
}

kvf_status bench_index(struct bench *bench)
{
    // Shards this small leave the index, which gets a sixteenth of a drive, as the limit.
    uint64_t chunk_bytes = MAX(bench->shard_count * 4096 * 9 / 8, 11 * KIB);
    uint32_t heads = (uint32_t)bench->shard_count;
    struct rig_setup setup = {.layer_count = 1,
                              .model_heads = heads,
                              .rank_heads = heads,
                              .row_bytes = 16,
                              .chunk_tokens = RIG_BLOCK_TOKENS,
                              .token_count = PROMPT_CHUNKS * RIG_BLOCK_TOKENS,
                              .ram_bytes = 256 * MIB,
                              .disk_bytes = bench->chunk_count * chunk_bytes + 16 * MIB};
    return rig_run(bench, setup, measure_index);
}
