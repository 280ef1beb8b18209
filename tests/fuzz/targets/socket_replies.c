// What a store answers. The real library makes each of its calls, and the input changes the
// replies. Whatever they say, every call ends, and a load that succeeds has the bytes.
#include <stdlib.h>
#include <string.h>

#include "connectors/client/client.h"
#include "tests/fuzz/support/tampering_store.h"

enum {
    LAYERS = 2,
    HEADS = 2,
    ENTRY_BYTES = 128,
    BLOCK_TOKENS = 16,
    BLOCKS = 3,
    TOKENS = 2 * BLOCK_TOKENS + 5, // two chunks and a tail
    TIMEOUT_MS = 600 * 1000,
    REPLIES = 12, // or so, in a conversation
};

struct engine_side {
    kvf_namespace *space;
    kvf_prompt *prompt;
    kvf_client *client;
    kvf_pages *pages;
};

static uint8_t kv[LAYERS][BLOCKS * BLOCK_TOKENS][HEADS][ENTRY_BYTES];

static void describe(struct engine_side *side)
{
    kvf_layer_spec layer =
        KVF_INIT(kvf_layer_spec, .head_count = HEADS, .entry_bytes = ENTRY_BYTES);
    kvf_layer_spec layers[LAYERS] = {layer, layer};
    kvf_namespace_params params =
        KVF_INIT(kvf_namespace_params, .name = "m", .fingerprint = {{1}}, .dtype = "bfloat16",
                 .layers = layers, .layer_count = LAYERS, .chunk_tokens = BLOCK_TOKENS);
    ASSERT(kvf_namespace_create(&params, &side->space) == KVF_OK);
    ASSERT(kvf_prompt_create(side->space, NULL, &side->prompt) == KVF_OK);
    ASSERT(kvf_prompt_append(side->prompt, (uint32_t[TOKENS]){1}, TOKENS) == KVF_OK);
}

static void register_pages(struct engine_side *side)
{
    kvf_layer_pages layers[LAYERS];
    for (uint32_t i = 0; i < LAYERS; i++) {
        kvf_part part = {kv[i],           sizeof kv[i], BLOCK_TOKENS * sizeof kv[i][0],
                         sizeof kv[i][0], ENTRY_BYTES,  ENTRY_BYTES};
        layers[i] =
            KVF_INIT(kvf_layer_pages, .layer = i, .head_count = HEADS, .block_count = BLOCKS,
                     .block_tokens = BLOCK_TOKENS, .part_count = 1, .parts = {part});
    }
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = layers, .layer_count = LAYERS);
    ASSERT(kvf_pages_register(side->client, side->space, &params, &side->pages) == KVF_OK);
}

// A status that no caller knows, or one that says the call goes on, is no end.
static bool has_succeeded(kvf_status status)
{
    ASSERT(status != KVF_PENDING && strcmp(kvf_status_name(status), kvf_status_name(-1)) != 0);
    return status == KVF_OK;
}

static bool transfer(const struct engine_side *side, __typeof__(kvf_load) *start, uint32_t flags)
{
    kvf_block_table table = {(const int32_t[BLOCKS]){0, 1, 2}, BLOCKS};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = side->prompt, .tables = &table, .table_count = 1,
                 .end_token = TOKENS, .timeout_ms = TIMEOUT_MS, .flags = flags);
    kvf_op *op = NULL;
    ASSERT(start(side->pages, &params, &op) == KVF_OK);
    bool is_done = has_succeeded(kvf_op_wait(op));
    kvf_op_free(op);
    return is_done;
}

static uint8_t byte_of(size_t layer, size_t token)
{
    return (uint8_t)(1 + layer * TOKENS + token);
}

static bool load(const struct engine_side *side, uint32_t flags)
{
    memset(kv, 0, sizeof kv);
    bool is_loaded = transfer(side, kvf_load, flags);
    for (size_t i = 0; is_loaded && i < LAYERS * TOKENS; i++) {
        const uint8_t *entries = (const uint8_t *)kv[i / TOKENS][i % TOKENS];
        ASSERT(entries[0] == byte_of(i / TOKENS, i % TOKENS) &&
               memcmp(entries, entries + 1, sizeof kv[0][0] - 1) == 0);
    }
    return is_loaded;
}

static bool move_kv(const struct engine_side *side)
{
    for (size_t i = 0; i < LAYERS * TOKENS; i++) {
        memset(kv[i / TOKENS][i % TOKENS], byte_of(i / TOKENS, i % TOKENS), sizeof kv[0][0]);
    }
    bool is_sound = transfer(side, kvf_store, 0);
    kvf_match match = {.size = sizeof match};
    is_sound &=
        has_succeeded(kvf_lookup(side->client, side->prompt,
                                 &KVF_INIT(kvf_lookup_params, .timeout_ms = TIMEOUT_MS), &match));
    ASSERT(match.tokens <= match.stored_tokens && match.stored_tokens <= TOKENS);
    is_sound &= load(side, 0);
    return load(side, KVF_TRANSFER_BY_LAYER) && is_sound;
}

static bool hand_off(const struct engine_side *side)
{
    kvf_handoff_params params =
        KVF_INIT(kvf_handoff_params, .id = 1, .prompt = side->prompt, .timeout_ms = TIMEOUT_MS);
    kvf_handoff_state state = {.size = sizeof state};
    kvf_handoff *give = NULL;
    kvf_handoff *take = NULL;
    ASSERT(kvf_give(side->client, &params, &give) == KVF_OK);
    bool is_sound = has_succeeded(kvf_handoff_wait(give));
    kvf_handoff_finish(give);
    params.node = "another:1";
    ASSERT(kvf_take(side->client, &params, &take) == KVF_OK);
    is_sound &= has_succeeded(kvf_handoff_wait(take));
    kvf_handoff_poll(take, &state);
    ASSERT(state.tokens <= TOKENS && strlen(state.node) < sizeof state.node);
    kvf_handoff_free(take);
    kvf_handoff_free(give);
    return is_sound;
}

static bool manage(const struct engine_side *side)
{
    char *json = NULL;
    char *missed = NULL;
    uint64_t count = 0;
    kvf_purge_params purge =
        KVF_INIT(kvf_purge_params, .all = true, .timeout_ms = TIMEOUT_MS, .missed_nodes = &missed);
    bool is_sound = has_succeeded(kvf_client_purge(side->client, &purge, &count));
    is_sound &= has_succeeded(kvf_client_stat(side->client, TIMEOUT_MS, &json)) && strlen(json) > 0;
    kvf_change change = {.size = sizeof change};
    while (kvf_client_next_change(side->client, &change) != KVF_PENDING) {
    }
    free(json);
    free(missed);
    return is_sound;
}

static bool run(struct input script)
{
    struct engine_side side = {0};
    describe(&side);
    tampering_store_start(script);
    struct path socket = scratch_path(TAMPERING_SOCKET);
    kvf_client_params params =
        KVF_INIT(kvf_client_params, .socket_path = socket.text, .host_threads = 1,
                 .flags = KVF_CLIENT_REQUIRE_STORE | KVF_CLIENT_WATCH);
    bool is_sound = has_succeeded(kvf_client_open(&params, &side.client));
    if (is_sound) {
        register_pages(&side);
        is_sound = move_kv(&side);
        is_sound &= hand_off(&side);
        is_sound &= manage(&side);
        kvf_pages_free(side.pages);
        kvf_client_close(side.client);
    }
    tampering_store_stop();
    kvf_prompt_free(side.prompt);
    kvf_namespace_free(side.space);
    return is_sound;
}

static void sow_change(enum verdict verdict, enum tampering how, unsigned reply, size_t place,
                       uint64_t value, size_t value_bytes)
{
    struct buffer script = {0};
    add_cue(&script, how, (uint8_t)(place / 2), (uint8_t)reply);
    buffer_append(&script, &value, value_bytes);
    seed_buffer(verdict, &script);
}

static void sow(void)
{
    sow_change(ACCEPTED, OVERWRITE_BODY, UINT8_MAX, 0, 0, 8); // there is no such reply
    for (unsigned reply = 0; reply < REPLIES; reply++) {
        sow_change(EITHER, OVERWRITE_BODY, reply, 0, PAGE_BYTES, 8);
        sow_change(EITHER, reply % 2 ? REPLACE_END : REPEAT, reply, 8, 1, 8);
    }
    // Findings: a reply that says it is pending, and a status that there is not.
    sow_change(REFUSED, OVERWRITE_FRAME, 1, offsetof(struct frame, status), KVF_PENDING, 2);
    sow_change(REFUSED, OVERWRITE_FRAME, 3, offsetof(struct frame, status), 999, 2);
}

const struct fuzz_target socket_replies_target = {"socket_replies", run, sow, .takes_json = false};
