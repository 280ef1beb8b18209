// The suite "peers": a load from a peer, a remote lookup, and a trace's hit rate.
//
// Each node is an embedded store in this process, with a transport of its own on loopback.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/status.h"
#include "tools/bench/bench.h"
#include "tools/commands/remote.h"
#include "tools/replay/caches.h"

enum {
    MAX_NODES = 16,
    BLOCK_TOKENS = 16,
    PAGE_BYTES = 4096,
    PATIENCE_MS = 60 * 1000,
    LOOKUP_CHUNKS = 128,
    LOOKUP_PROMPTS = 100,
    TRACE_NODES = 4,
    TRACE_NODE_BLOCKS = 4000,
    TINY_ENTRY_BYTES = 4,
};

struct node {
    kvf_client *client;
    kvf_pages *pages;
    uint8_t *memory;
};

struct fleet {
    struct bench *bench;
    const char *transport;
    uint32_t node_count;
    uint64_t ram_bytes;
    uint32_t layer_count;
    uint32_t head_count;
    uint32_t entry_bytes;
    uint32_t chunk_tokens;
    uint32_t token_count; // that a node's pages hold
    const struct trace *trace;
    double *hit_percent; // of the trace

    kvf_namespace *space;
    int32_t *blocks;
    struct node nodes[MAX_NODES];
};

static uint64_t layer_bytes(const struct fleet *fleet)
{
    return (uint64_t)fleet->token_count * fleet->head_count * fleet->entry_bytes;
}

static uint64_t node_number(const struct node *node, const char *name, const char *part)
{
    json_t *stat = NULL;
    uint64_t number =
        remote_stat(node->client, &stat) == KVF_OK ? stat_number(stat, name, part) : 0;
    json_decref(stat);
    return number;
}

static kvf_status register_pages(struct fleet *fleet, struct node *node)
{
    node->memory = malloc(fleet->layer_count * layer_bytes(fleet));
    kvf_layer_pages *layers = calloc(fleet->layer_count, sizeof *layers);
    uint64_t head_bytes = (uint64_t)BLOCK_TOKENS * fleet->entry_bytes;
    for (uint32_t i = 0; node->memory && layers && i < fleet->layer_count; i++) {
        uint8_t *base = memset(node->memory + i * layer_bytes(fleet),
                               (int)(node - fleet->nodes + i), layer_bytes(fleet));
        layers[i] = KVF_INIT(kvf_layer_pages, .layer = i, .head_count = fleet->head_count,
                             .block_count = fleet->token_count / BLOCK_TOKENS,
                             .block_tokens = BLOCK_TOKENS, .part_count = 1);
        layers[i].parts[0] = (kvf_part){
            base,       layer_bytes(fleet), fleet->head_count * head_bytes, fleet->entry_bytes,
            head_bytes, fleet->entry_bytes};
    }
    kvf_pages_params params =
        KVF_INIT(kvf_pages_params, .layers = layers, .layer_count = fleet->layer_count);
    kvf_status status = node->memory && layers
                            ? kvf_pages_register(node->client, fleet->space, &params, &node->pages)
                            : FAIL_NO_MEMORY();
    free(layers);
    return status == KVF_OK ? kvf_client_wait_ready(node->client, PATIENCE_MS) : status;
}

// A node is given the addresses of those before it, and they learn of it when it connects.
static kvf_status start_node(struct fleet *fleet, struct node *node, struct buffer *addresses)
{
    const struct bench *bench = fleet->bench;
    struct path socket = path_format("%s/node%td", bench->directory.text, node - fleet->nodes);
    struct path ram = path_format("%ju", (uintmax_t)fleet->ram_bytes);
    const char *transport = fleet->transport ? fleet->transport : fleet->bench->transport.backend;
    const char *flags[] = {"--ram",
                           ram.text,
                           "--listen",
                           "127.0.0.1:0",
                           "--peers",
                           addresses->data,
                           "--net-devices",
                           "lo",
                           "--log-level",
                           "error",
                           transport ? "--transport" : NULL,
                           transport,
                           NULL};
    TRY(kvf_client_open(&KVF_INIT(kvf_client_params, .socket_path = socket.text,
                                  .store_flags = flags, .flags = KVF_CLIENT_EMBED,
                                  .host_threads = (uint32_t)bench->thread_count),
                        &node->client));
    json_t *stat = NULL;
    TRY(remote_stat(node->client, &stat));
    buffer_printf(addresses, "%s,", stat_text(json_object_get(stat, "cluster"), "address"));
    json_decref(stat);
    return addresses->failed ? FAIL_NO_MEMORY() : register_pages(fleet, node);
}

static kvf_status create_namespace(struct fleet *fleet)
{
    struct buffer layers = {0};
    kvf_layer_spec layer = KVF_INIT(kvf_layer_spec, .head_count = fleet->head_count,
                                    .entry_bytes = fleet->entry_bytes);
    for (uint32_t i = 0; i < fleet->layer_count; i++) {
        BUFFER_PUSH(&layers, layer);
    }
    kvf_namespace_params params = KVF_INIT(
        kvf_namespace_params, .fingerprint = {{1}}, .dtype = "bfloat16", .layers = layers.data,
        .layer_count = fleet->layer_count, .chunk_tokens = fleet->chunk_tokens);
    kvf_status status =
        layers.failed ? FAIL_NO_MEMORY() : kvf_namespace_create(&params, &fleet->space);
    buffer_free(&layers);
    return status;
}

static kvf_status start_fleet(struct fleet *fleet)
{
    TRY(create_namespace(fleet));
    fleet->blocks = calloc(fleet->token_count / BLOCK_TOKENS, sizeof *fleet->blocks);
    TRY(fleet->blocks ? KVF_OK : FAIL_NO_MEMORY());
    for (uint32_t i = 0; i < fleet->token_count / BLOCK_TOKENS; i++) {
        fleet->blocks[i] = (int32_t)i;
    }
    struct buffer addresses = {0};
    buffer_printf(&addresses, ",");
    kvf_status status = addresses.failed ? FAIL_NO_MEMORY() : KVF_OK;
    for (uint32_t i = 0; i < fleet->node_count && status == KVF_OK; i++) {
        status = start_node(fleet, &fleet->nodes[i], &addresses);
    }
    buffer_free(&addresses);
    uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
    for (uint32_t i = 0; i < fleet->node_count && status == KVF_OK;) {
        i += node_number(&fleet->nodes[i], "cluster", "peers_up") == fleet->node_count - 1;
        status =
            clock_now_ns() < deadline_ns ? KVF_OK : FAIL(KVF_TIMEOUT, "the nodes did not link");
        usleep(1000);
    }
    return status;
}

static kvf_status with_fleet(struct fleet fleet, kvf_status (*measure)(const struct fleet *fleet))
{
    kvf_status status = start_fleet(&fleet);
    status = status == KVF_OK ? measure(&fleet) : status;
    for (struct node *node = fleet.nodes; node < fleet.nodes + fleet.node_count; node++) {
        kvf_pages_free(node->pages);
        kvf_client_close(node->client);
        free(node->memory);
    }
    kvf_namespace_free(fleet.space);
    free(fleet.blocks);
    return status;
}

static kvf_status move(const struct fleet *fleet, const struct node *node, bool loads,
                       kvf_prompt *prompt, uint32_t first_token, uint32_t end_token)
{
    kvf_block_table table = {fleet->blocks, fleet->token_count / BLOCK_TOKENS};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = prompt, .tables = &table, .table_count = 1,
                 .first_token = first_token, .end_token = end_token);
    kvf_op *op = NULL;
    TRY((loads ? kvf_load : kvf_store)(node->pages, &params, &op));
    kvf_status status = kvf_op_wait(op);
    kvf_op_free(op);
    return status;
}

static uint32_t look_up(const struct node *node, kvf_prompt *prompt)
{
    kvf_match match = {.size = sizeof match};
    kvf_lookup(node->client, prompt, NULL, &match);
    return match.tokens;
}

// Stores a new prompt on one node, and returns once the first node finds it. Free it in any case.
static kvf_status plant(const struct fleet *fleet, uint32_t number, kvf_prompt **prompt)
{
    TRY(kvf_prompt_create(fleet->space, NULL, prompt));
    for (uint32_t i = 0; i < fleet->token_count; i++) {
        TRY(kvf_prompt_append(*prompt, &number, 1));
    }
    const struct node *holder = &fleet->nodes[1 + number % (MAX(fleet->node_count, 2) - 1)];
    TRY(move(fleet, holder, false, *prompt, 0, fleet->token_count));
    uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
    while (look_up(fleet->nodes, *prompt) != fleet->token_count) {
        TRY(clock_now_ns() < deadline_ns ? KVF_OK
                                         : FAIL(KVF_MISS, "a peer's prompt was not found"));
    }
    return KVF_OK;
}

static kvf_status measure_loads(const struct fleet *fleet)
{
    uint64_t kv_bytes = fleet->layer_count * layer_bytes(fleet);
    struct samples rates = {0};
    for (uint32_t run = 0; run < fleet->bench->run_count; run++) {
        kvf_prompt *prompt = NULL;
        kvf_status status = plant(fleet, run, &prompt);
        uint64_t start_ns = clock_now_ns();
        status = status == KVF_OK ? move(fleet, fleet->nodes, true, prompt, 0, fleet->token_count)
                                  : status;
        samples_add(&rates, gigabytes_per_second(kv_bytes, seconds_since(start_ns)));
        kvf_prompt_free(prompt);
        TRY(status);
    }
    if (memcmp(fleet->nodes[0].memory, fleet->nodes[1].memory, kv_bytes) != 0) {
        return FAIL(KVF_CORRUPT, "the bytes that came from the peer differ");
    }
    struct path name = path_format("a peer's RAM to host pages, %s", fleet->transport);
    bench_report(fleet->bench, (struct row){name.text, samples_median(&rates), .unit = "GB/s"});
    return KVF_OK;
}

static kvf_status measure_lookups(const struct fleet *fleet)
{
    uint64_t most_requests = 0;
    struct samples times = {0};
    for (uint32_t number = 0; number < LOOKUP_PROMPTS; number++) {
        kvf_prompt *prompt = NULL;
        kvf_status status = plant(fleet, number, &prompt);
        uint64_t requests = node_number(fleet->nodes, "peer_requests", NULL);
        uint64_t start_ns = clock_now_ns();
        bool is_found = status == KVF_OK && look_up(fleet->nodes, prompt) == fleet->token_count;
        samples_add(&times, seconds_since(start_ns) * 1000);
        kvf_prompt_free(prompt);
        TRY(status == KVF_OK && !is_found ? FAIL(KVF_MISS, "a peer's prompt was lost") : status);
        requests = node_number(fleet->nodes, "peer_requests", NULL) - requests;
        most_requests = MAX(most_requests, requests);
    }
    struct path name =
        path_format("remote lookup of %d chunks, %u nodes", LOOKUP_CHUNKS, fleet->node_count);
    bench_report(fleet->bench, (struct row){name.text, samples_median(&times), "ms",
                                            .bound = AT_MOST, .target = 1});
    name = path_format("most requests for it, %u nodes", fleet->node_count);
    bench_report(fleet->bench, (struct row){name.text, (double)most_requests, "", .bound = AT_MOST,
                                            .target = log2(LOOKUP_CHUNKS) + 2});
    return KVF_OK;
}

// A block of the trace is a chunk of one token, its number.
static kvf_status replay_request(const struct fleet *fleet, const struct node *node,
                                 struct trace_request request, uint64_t *hit_blocks)
{
    kvf_prompt *prompt = NULL;
    TRY(kvf_prompt_create(fleet->space, NULL, &prompt));
    kvf_status status = kvf_prompt_append(prompt, request.blocks, request.count);
    uint32_t hit = status == KVF_OK ? look_up(node, prompt) : 0;
    hit = hit > 0 && move(fleet, node, true, prompt, 0, hit) == KVF_OK ? hit : 0;
    *hit_blocks += hit;
    if (status == KVF_OK && hit < request.count) {
        status = move(fleet, node, false, prompt, hit, request.count);
    }
    kvf_prompt_free(prompt);
    return status;
}

static kvf_status measure_trace(const struct fleet *fleet)
{
    uint64_t hit_blocks = 0;
    for (size_t i = 0; i < trace_request_count(fleet->trace); i++) {
        struct trace_request request = trace_request(fleet->trace, i);
        const struct node *node = &fleet->nodes[i % fleet->node_count];
        TRY(request.count > 0 ? replay_request(fleet, node, request, &hit_blocks) : KVF_OK);
    }
    *fleet->hit_percent = 100 * trace_hit_rate(fleet->trace, hit_blocks);
    return KVF_OK;
}

static kvf_status report_loads(struct bench *bench, const char *transport)
{
    struct fleet llama = {.bench = bench,
                          .transport = transport,
                          .node_count = 2,
                          .layer_count = 32,
                          .head_count = 8,
                          .entry_bytes = 512,
                          .chunk_tokens = KVF_MAX_CHUNK_TOKENS,
                          .token_count = 1};
    uint64_t token_bytes = llama.layer_count * layer_bytes(&llama);
    llama.token_count =
        (uint32_t)round_up(divide_up(bench->size_bytes, token_bytes), llama.chunk_tokens);
    llama.ram_bytes = llama.token_count * token_bytes / 4 * 5 + 256 * MIB;
    return with_fleet(llama, measure_loads);
}

static kvf_status report_lookups(struct bench *bench, uint32_t node_count)
{
    struct fleet fleet = {
        .bench = bench,
        .node_count = node_count,
        .ram_bytes = 32 * MIB,
        .layer_count = 1,
        .head_count = 1,
        .entry_bytes = TINY_ENTRY_BYTES,
        .chunk_tokens = KVF_MAX_CHUNK_TOKENS,
        .token_count = LOOKUP_CHUNKS * KVF_MAX_CHUNK_TOKENS - BLOCK_TOKENS,
    };
    return with_fleet(fleet, measure_lookups);
}

static kvf_status run_trace(struct bench *bench, const struct trace *trace, uint32_t node_count,
                            uint64_t node_blocks, double *percent)
{
    struct fleet fleet = {
        .bench = bench,
        .node_count = node_count,
        .ram_bytes = (node_blocks + 1) * PAGE_BYTES, // with the board
        .layer_count = 1,
        .head_count = 1,
        .entry_bytes = TINY_ENTRY_BYTES,
        .chunk_tokens = 1,
        .token_count = (uint32_t)round_up(trace->longest_count + 1, BLOCK_TOKENS),
        .trace = trace,
        .hit_percent = percent,
    };
    return with_fleet(fleet, measure_trace);
}

static kvf_status report_trace(struct bench *bench, const struct trace *trace)
{
    double alone = 0;
    for (uint64_t blocks = TRACE_NODE_BLOCKS / TRACE_NODES;
         blocks <= TRACE_NODES * TRACE_NODE_BLOCKS; blocks *= TRACE_NODES) {
        uint64_t hit_blocks = 0;
        TRY(replay_online(trace, blocks, true, &hit_blocks));
        TRY(run_trace(bench, trace, 1, blocks, &alone));
        struct path name =
            path_format("trace's hit rate, a store of %ju blocks", (uintmax_t)blocks);
        double replayed = 100 * trace_hit_rate(trace, hit_blocks);
        bench_report(bench,
                     (struct row){name.text, alone, "%", "its replay", replayed, NO_TARGET, 0});
    }
    double together = 0;
    TRY(run_trace(bench, trace, TRACE_NODES, TRACE_NODE_BLOCKS, &together));
    bench_report(bench, (struct row){"trace's hit rate, 4 stores of 4,000 blocks", together, "%",
                                     "one of 16,000", alone, AT_LEAST, 0.9});
    return KVF_OK;
}

kvf_status bench_peers(struct bench *bench)
{
    prepare_to_serve(); // 16 nodes have more than the usual 1,024 descriptors
    const char *chosen = bench->transport.backend;
    TRY(report_loads(bench, chosen ? chosen : "ucx"));
    TRY(chosen ? KVF_OK : report_loads(bench, "libfabric"));
    TRY(report_lookups(bench, 4));
    TRY(report_lookups(bench, MAX_NODES));
    if (!bench->trace_path) {
        return KVF_OK;
    }
    struct trace trace;
    kvf_status status = trace_read(bench->trace_path, TRACE_BLOCK_TOKENS, &trace);
    status = status == KVF_OK ? report_trace(bench, &trace) : status;
    trace_free(&trace);
    return status;
}
