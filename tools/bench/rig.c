#include "tools/bench/rig.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "tools/commands/remote.h"

enum {
    MAX_RIG_LAYERS = 32,
    PARTS = 2
};

struct rig_setup llama_setup(const struct bench *bench, uint32_t rank_heads, bool on_gpu)
{
    struct rig_setup setup = {.layer_count = 32,
                              .model_heads = 8,
                              .rank_heads = rank_heads,
                              .row_bytes = 128 * 2,
                              .on_gpu = on_gpu,
                              .ram_bytes = 3 * bench->size_bytes};
    uint64_t token_bytes = (uint64_t)setup.layer_count * rank_heads * PARTS * setup.row_bytes;
    setup.token_count = (uint32_t)(bench->size_bytes / token_bytes);
    return setup;
}

kvf_status gpu_result(const struct rig *rig, kvf_status status)
{
    return status == KVF_OK ? KVF_OK : FAIL(status, "CUDA: %s", rig->bench->gpu->last_error());
}

static kvf_status spawn_store(struct rig *rig)
{
    struct path ram = path_format("%" PRIu64, rig->setup.ram_bytes);
    struct path disk_size = path_format("%" PRIu64, rig->setup.disk_bytes);
    const char *arguments[] = {"kvferry",
                               "store",
                               "--socket",
                               rig->socket_path.text,
                               "--ram",
                               ram.text,
                               "--log-level",
                               "warning",
                               "--compression",
                               rig->bench->kv_path ? "on" : "off",
                               rig->setup.disk_bytes > 0 ? "--disk" : NULL,
                               rig->disk_path.text,
                               "--disk-size",
                               disk_size.text,
                               NULL};
    rig->store = fork();
    if (rig->store == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execv("/proc/self/exe", (char *const *)arguments);
        _exit(EXIT_FAILURE);
    }
    return rig->store > 0 ? KVF_OK
                          : FAIL(KVF_IO_ERROR, "cannot start a store: %s", error_text(errno));
}

kvf_status rig_start_store(struct rig *rig)
{
    TRY(spawn_store(rig));
    kvf_client *probe = NULL;
    while (remote_open(rig->socket_path.text, &probe) != KVF_OK) {
        if (waitpid(rig->store, NULL, WNOHANG) != 0) {
            rig->store = 0;
            return FAIL(KVF_UNAVAILABLE, "the benchmark's store did not start");
        }
        poll(NULL, 0, 2);
    }
    kvf_client_close(probe);
    return KVF_OK;
}

kvf_status rig_stop_store(struct rig *rig)
{
    int status = 0;
    if (rig->store > 0) {
        kill(rig->store, SIGTERM);
        waitpid(rig->store, &status, 0);
    }
    rig->store = 0;
    return status == 0 ? KVF_OK : FAIL(KVF_IO_ERROR, "the benchmark's store failed");
}

static uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ *state >> 32;
}

static kvf_status make_tables(struct rig *rig)
{
    uint32_t block_count = 2 * rig->table_length;
    rig->tokens = malloc(rig->setup.token_count * sizeof *rig->tokens);
    rig->stored_blocks = malloc(block_count * sizeof *rig->stored_blocks);
    if (!rig->tokens || !rig->stored_blocks) {
        return FAIL_NO_MEMORY();
    }
    uint64_t random = 1;
    for (uint32_t i = 0; i < rig->setup.token_count; i++) {
        rig->tokens[i] = (uint32_t)(next_random(&random) % 128000);
    }
    for (uint32_t i = 0; i < block_count; i++) {
        uint64_t other = next_random(&random) % (i + 1);
        rig->stored_blocks[i] = other == i ? 0 : rig->stored_blocks[other];
        rig->stored_blocks[other] = (int32_t)i;
    }
    rig->loaded_blocks = rig->stored_blocks + rig->table_length;
    return KVF_OK;
}

static kvf_status make_memory(struct rig *rig)
{
    size_t size = rig->layer_bytes * rig->setup.layer_count;
    if (rig->setup.on_gpu) {
        TRY(gpu_result(rig, rig->bench->gpu->allocate(size, false, (void **)&rig->memory)));
        return gpu_result(rig, rig->bench->gpu->fill(rig->memory, size, 1));
    }
    uint64_t *words = aligned_alloc(4096, round_up(size, 4096));
    if (!words) {
        return FAIL_NO_MEMORY();
    }
    uint64_t random = 2;
    for (size_t i = 0; i < size / sizeof *words; i++) {
        words[i] = next_random(&random);
    }
    rig->memory = (uint8_t *)words;
    return KVF_OK;
}

uint8_t *rig_page(const struct rig *rig, uint32_t layer, uint32_t part, int32_t block)
{
    return rig->memory + layer * rig->layer_bytes + part * rig->layer_bytes / PARTS +
           (uint64_t)block * rig->page_bytes;
}

static kvf_status make_namespace(struct rig *rig)
{
    const struct rig_setup *setup = &rig->setup;
    kvf_layer_spec specs[MAX_RIG_LAYERS];
    for (uint32_t i = 0; i < setup->layer_count; i++) {
        specs[i] = KVF_INIT(kvf_layer_spec, .head_count = setup->model_heads,
                            .entry_bytes = PARTS * setup->row_bytes);
    }
    kvf_namespace_params model = KVF_INIT(
        kvf_namespace_params, .name = "benchmark", .fingerprint = {{1}}, .dtype = "bfloat16",
        .layers = specs, .layer_count = setup->layer_count, .chunk_tokens = setup->chunk_tokens);
    return kvf_namespace_create(&model, &rig->space);
}

kvf_status rig_register(const struct rig *rig, uint32_t first_head, uint32_t head_count,
                        uint32_t block_tokens, kvf_pages **registered)
{
    const struct rig_setup *setup = &rig->setup;
    uint64_t token_bytes = rig->page_bytes / RIG_BLOCK_TOKENS;
    uint64_t skipped_bytes = (uint64_t)first_head * setup->row_bytes;
    kvf_layer_pages layers[MAX_RIG_LAYERS];
    for (uint32_t i = 0; i < setup->layer_count; i++) {
        layers[i] = KVF_INIT(kvf_layer_pages, .layer = i, .first_head = first_head,
                             .head_count = head_count, .block_tokens = block_tokens,
                             .block_count = 2 * rig->table_length * RIG_BLOCK_TOKENS / block_tokens,
                             .part_count = PARTS);
        for (uint32_t part = 0; part < PARTS; part++) {
            layers[i].parts[part] = (kvf_part){
                .base = rig_page(rig, i, part, 0) + skipped_bytes,
                .extent_bytes = rig->layer_bytes / PARTS - skipped_bytes,
                .block_stride = block_tokens * token_bytes,
                .token_stride = token_bytes,
                .head_stride = setup->row_bytes,
                .entry_bytes = setup->row_bytes,
            };
        }
    }
    kvf_pages_params pages =
        KVF_INIT(kvf_pages_params, .layers = layers, .layer_count = setup->layer_count,
                 .memory = setup->on_gpu ? KVF_MEMORY_CUDA : KVF_MEMORY_HOST);
    return kvf_pages_register(rig->client, rig->space, &pages, registered);
}

static kvf_status build(struct rig *rig)
{
    TRY(rig_start_store(rig));
    kvf_client_params params = KVF_INIT(kvf_client_params, .socket_path = rig->socket_path.text,
                                        .flags = KVF_CLIENT_REQUIRE_STORE,
                                        .host_threads = (uint32_t)rig->bench->thread_count);
    TRY(kvf_client_open(&params, &rig->client));
    TRY(make_tables(rig));
    TRY(make_memory(rig));
    TRY(rig->bench->kv_path ? rig_fill_with_real_kv(rig) : KVF_OK);
    TRY(make_namespace(rig));
    TRY(rig_register(rig, 0, rig->setup.rank_heads, RIG_BLOCK_TOKENS, &rig->pages));
    return kvf_client_wait_ready(rig->client, RIG_TIMEOUT_MS);
}

kvf_status rig_run(struct bench *bench, struct rig_setup setup,
                   kvf_status (*measure)(struct rig *rig))
{
    struct rig rig = {
        .bench = bench,
        .setup = setup,
        .socket_path = path_format("%s/socket", bench->directory.text),
        .disk_path = path_format("%s/disk", bench->directory.text),
        .table_length = (uint32_t)divide_up(setup.token_count, RIG_BLOCK_TOKENS),
        .page_bytes = (uint64_t)RIG_BLOCK_TOKENS * setup.rank_heads * setup.row_bytes,
    };
    rig.layer_bytes = rig.page_bytes * PARTS * 2 * rig.table_length;
    rig.kv_bytes = rig.layer_bytes / 2 * setup.layer_count;
    kvf_status status = build(&rig);
    status = status == KVF_OK ? measure(&rig) : status;

    kvf_pages_free(rig.pages);
    kvf_namespace_free(rig.space);
    kvf_client_close(rig.client);
    if (setup.on_gpu) {
        bench->gpu->release(rig.memory, false);
    } else {
        free(rig.memory);
    }
    free(rig.tokens);
    free(rig.stored_blocks);
    struct path why = path_format("%s", kvf_last_error());
    kvf_status stopped = rig_stop_store(&rig);
    remove_tree(rig.disk_path.text);
    return status != KVF_OK ? FAIL(status, "%s", why.text) : stopped;
}

kvf_status rig_prompt(const struct rig *rig, uint64_t number, uint32_t token_count,
                      kvf_prompt **prompt)
{
    char salt[24];
    snprintf(salt, sizeof salt, "%" PRIu64, number);
    TRY(kvf_prompt_create(rig->space, &KVF_INIT(kvf_prompt_params, .salt = salt), prompt));
    return kvf_prompt_append(*prompt, rig->tokens, token_count);
}

static kvf_status transfer(const struct rig *rig, bool loads, uint64_t prompt_number,
                           uint32_t token_count, uint32_t flags, double *seconds)
{
    kvf_block_table table = {loads ? rig->loaded_blocks : rig->stored_blocks, rig->table_length};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .tables = &table, .table_count = 1, .end_token = token_count,
                 .timeout_ms = RIG_TIMEOUT_MS, .flags = flags);
    kvf_op *op = NULL;
    uint64_t start_ns = clock_now_ns();
    kvf_status status = rig_prompt(rig, prompt_number, token_count, &params.prompt);
    status = status == KVF_OK ? (loads ? kvf_load : kvf_store)(rig->pages, &params, &op) : status;
    status = status == KVF_OK ? kvf_op_wait(op) : status;
    if (seconds) {
        *seconds = seconds_since(start_ns);
    }
    kvf_op_free(op);
    kvf_prompt_free(params.prompt);
    return status;
}

kvf_status rig_store(const struct rig *rig, uint64_t prompt_number, uint32_t token_count,
                     double *seconds)
{
    return transfer(rig, false, prompt_number, token_count, KVF_TRANSFER_WAIT_FOR_ROOM, seconds);
}

kvf_status rig_load(const struct rig *rig, uint64_t prompt_number, uint32_t token_count,
                    double *seconds)
{
    return transfer(rig, true, prompt_number, token_count, 0, seconds);
}

kvf_status rig_load_by_layer(const struct rig *rig, uint64_t prompt_number, double *seconds)
{
    return transfer(rig, true, prompt_number, rig->setup.token_count, KVF_TRANSFER_BY_LAYER,
                    seconds);
}

static bool halves_are_equal(const struct rig *rig, const uint8_t *part)
{
    bool are_equal = true;
    for (uint32_t i = 0; i < rig->table_length; i++) {
        are_equal &=
            memcmp(part + (uint64_t)rig->stored_blocks[i] * rig->page_bytes,
                   part + (uint64_t)rig->loaded_blocks[i] * rig->page_bytes, rig->page_bytes) == 0;
    }
    return are_equal;
}

kvf_status rig_verify(const struct rig *rig)
{
    size_t part_bytes = rig->layer_bytes / PARTS;
    uint8_t *copy = rig->setup.on_gpu ? malloc(part_bytes) : NULL;
    kvf_status status = rig->setup.on_gpu && !copy ? FAIL_NO_MEMORY() : KVF_OK;
    for (uint32_t i = 0; i < rig->setup.layer_count * PARTS && status == KVF_OK; i++) {
        const uint8_t *part = rig_page(rig, i / PARTS, i % PARTS, 0);
        status = copy ? gpu_result(rig, rig->bench->gpu->copy(copy, part, part_bytes)) : KVF_OK;
        if (status == KVF_OK && !halves_are_equal(rig, copy ? copy : part)) {
            status = FAIL(KVF_CORRUPT, "layer %u came back different", i / PARTS);
        }
    }
    free(copy);
    return status;
}
