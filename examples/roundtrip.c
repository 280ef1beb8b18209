// Keeps a prompt's KV on disk. Run it twice: the second time, it loads what the first computed.
//
//   cc roundtrip.c $(pkg-config --cflags --libs kvferry) -o roundtrip && ./roundtrip /var/tmp/kv
#include <stdio.h>
#include <stdlib.h>

#include <kvferry.h>

enum {
    TOKENS = 1024,
    BLOCK_TOKENS = 16,
    BLOCKS = TOKENS / BLOCK_TOKENS,
    ENTRY_VALUES = 128, // a key and a value
};

// A model of one layer and one head. On a GPU this would be device memory, as KVF_MEMORY_CUDA.
static float kv[BLOCKS][BLOCK_TOKENS][ENTRY_VALUES];

static void check(kvf_status status)
{
    if (status != KVF_OK) {
        fprintf(stderr, "%s: %s\n", kvf_status_name(status), kvf_last_error());
        exit(1);
    }
}

static kvf_pages *register_kv(kvf_client *client, kvf_namespace *space)
{
    kvf_layer_pages layer = KVF_INIT(kvf_layer_pages, .head_count = 1, .block_count = BLOCKS,
                                     .block_tokens = BLOCK_TOKENS, .part_count = 1);
    layer.parts[0] = (kvf_part){.base = kv,
                                .extent_bytes = sizeof kv,
                                .block_stride = sizeof *kv,
                                .token_stride = sizeof **kv,
                                .entry_bytes = sizeof **kv};
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = &layer, .layer_count = 1);
    kvf_pages *pages = NULL;
    check(kvf_pages_register(client, space, &params, &pages));
    return pages;
}

int main(int count, char **arguments)
{
    const char *flags[] = {
        "--ram", "16MiB", "--disk-size", "64MiB", "--disk", count > 1 ? arguments[1] : "kv", NULL};
    kvf_client *client = NULL;
    check(kvf_client_open(&KVF_INIT(kvf_client_params, .socket_path = "roundtrip.sock",
                                    .flags = KVF_CLIENT_EMBED, .store_flags = flags),
                          &client));

    // A real model's fingerprint comes from kvf_fingerprint.
    kvf_layer_spec layer = KVF_INIT(kvf_layer_spec, .head_count = 1, .entry_bytes = sizeof **kv);
    kvf_namespace *space = NULL;
    check(kvf_namespace_create(&KVF_INIT(kvf_namespace_params, .fingerprint = {{1}},
                                         .dtype = "float32", .layers = &layer, .layer_count = 1),
                               &space));
    kvf_pages *pages = register_kv(client, space);

    kvf_prompt *prompt = NULL;
    int32_t blocks[BLOCKS];
    check(kvf_prompt_create(space, NULL, &prompt));
    for (uint32_t token = 0; token < TOKENS; token++) {
        check(kvf_prompt_append(prompt, &token, 1));
        blocks[token / BLOCK_TOKENS] = (int32_t)token / BLOCK_TOKENS;
    }

    kvf_match match = {.size = sizeof match};
    bool hits = kvf_lookup(client, prompt, NULL, &match) == KVF_OK && match.tokens == TOKENS;
    if (!hits) {
        kv[BLOCKS - 1][0][0] = 42; // here a model would run
    }
    kvf_block_table table = {blocks, BLOCKS};
    kvf_transfer_params all = KVF_INIT(kvf_transfer_params, .prompt = prompt, .tables = &table,
                                       .table_count = 1, .end_token = TOKENS);
    kvf_op *op = NULL;
    check(hits ? kvf_load(pages, &all, &op) : kvf_store(pages, &all, &op));
    check(kvf_op_wait(op));
    printf("%s %d tokens, with the value %g\n", hits ? "loaded" : "stored", TOKENS,
           kv[BLOCKS - 1][0][0]);

    kvf_op_free(op);
    kvf_prompt_free(prompt);
    kvf_pages_free(pages);
    kvf_namespace_free(space);
    kvf_client_close(client); // which flushes
}
