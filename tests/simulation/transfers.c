#include "tests/simulation/transfers.h"

#include <string.h>

#include "tests/simulation/model.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

enum {
    POISON = 0xff,
    MAX_RANKS = 2,
};

struct rank {
    uint32_t first_layer;
    uint32_t layer_count;
    uint32_t first_head;
    uint32_t head_count;
    kvf_pages *pages;
    kvf_op *op;
    uint32_t done_token;
};

struct ranks {
    struct rank items[MAX_RANKS];
    uint32_t count;
    struct stopwatch stopwatch;
    kvf_status status; // the first that was not KVF_OK
};

struct caller *caller_new(kvf_client *client, uint32_t machine, kvf_namespace *const *spaces)
{
    struct caller *caller = own_memory(sizeof *caller);
    caller->client = client;
    caller->machine = machine;
    caller->spaces = spaces;
    for (int32_t i = 0; i < BLOCKS; i++) {
        uint64_t other = draw_below(i + 1);
        caller->blocks[i] = caller->blocks[other];
        caller->blocks[other] = i;
    }
    memset(caller->pages, POISON, sizeof caller->pages);
    return caller;
}

bool caller_take_text(struct caller *caller, const struct text *text)
{
    kvf_prompt_free(caller->prompt);
    caller->prompt = text ? text_prompt(text, caller->spaces[text->model]) : NULL;
    caller->text = text ? *text : (struct text){0};
    return caller->prompt != NULL;
}

kvf_match caller_look_up(struct caller *caller, uint32_t timeout_ms, uint32_t flags)
{
    kvf_match match = {.size = sizeof match};
    kvf_lookup_params params =
        KVF_INIT(kvf_lookup_params, .timeout_ms = timeout_ms, .flags = flags);
    struct stopwatch stopwatch = stopwatch_start();
    kvf_status status = kvf_lookup(caller->client, caller->prompt, &params, &match);
    stopwatch_check(stopwatch, timeout_ms, "a lookup");
    note("lookup of %s: %s, %u tokens", text_name(&caller->text).text, kvf_status_name(status),
         match.tokens);
    REQUIRE((status == KVF_OK) == (match.tokens > 0) && match.tokens <= match.stored_tokens &&
                match.stored_tokens <= caller->text.length,
            "the match makes no sense");
    tally("tokens found in RAM", match.ram_tokens);
    tally("tokens found on disk", match.tokens - match.ram_tokens - match.peer_tokens);
    tally("tokens found at peers", match.peer_tokens);
    return match;
}

// ---- The ranks ----

static struct ranks draw_ranks(const struct transfer *transfer)
{
    static const struct ranks splits[] = {
        {.items = {{0, LAYERS, .first_head = 0, HEADS}}, 1},
        {.items = {{0, LAYERS, .first_head = 0, 1}, {0, LAYERS, .first_head = 1, 1}}, 2},
        {.items = {{1, 1, .first_head = 0, HEADS}, {0, 1, .first_head = 0, HEADS}}, 2},
    };
    struct ranks ranks = splits[draw_below(COUNT_OF(splits))];
    ranks.count = transfer->lacks_a_rank ? 1 : ranks.count;
    return ranks;
}

static kvf_status register_pages(struct caller *caller, struct rank *rank)
{
    kvf_layer_pages layers[LAYERS];
    for (uint32_t i = 0, layer = rank->first_layer; i < rank->layer_count; i++, layer++) {
        kvf_part part = {
            .base = &caller->pages[layer][0][0][rank->first_head],
            .extent_bytes = sizeof caller->pages[0] - rank->first_head * sizeof(struct entry),
            .block_stride = sizeof caller->pages[0][0],
            .token_stride = sizeof caller->pages[0][0][0],
            .head_stride = sizeof(struct entry),
            .entry_bytes = sizeof(struct entry),
        };
        layers[i] = KVF_INIT(kvf_layer_pages, .layer = layer, .first_head = rank->first_head,
                             .head_count = rank->head_count, .block_count = BLOCKS,
                             .block_tokens = BLOCK_TOKENS, .part_count = 1, .parts = {part});
    }
    kvf_pages_params params =
        KVF_INIT(kvf_pages_params, .layers = layers, .layer_count = rank->layer_count);
    return kvf_pages_register(caller->client, caller->spaces[caller->text.model], &params,
                              &rank->pages);
}

static struct ranks submit(struct caller *caller, const struct transfer *transfer,
                           kvf_status (*start)(kvf_pages *, const kvf_transfer_params *, kvf_op **))
{
    struct ranks ranks = draw_ranks(transfer);
    kvf_block_table table = {caller->blocks, BLOCKS};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = caller->prompt, .tables = &table, .table_count = 1,
                 .first_token = transfer->first_token, .end_token = transfer->end_token,
                 .stored_tokens = transfer->stored_tokens, .timeout_ms = transfer->timeout_ms,
                 .flags = transfer->flags);
    ranks.stopwatch = stopwatch_start();
    for (struct rank *rank = ranks.items; rank < ranks.items + ranks.count; rank++) {
        kvf_status status = register_pages(caller, rank);
        status = status == KVF_OK ? start(rank->pages, &params, &rank->op) : status;
        REQUIRE(status == KVF_OK || status == KVF_NO_MEMORY, "%s", kvf_last_error());
        ranks.status = ranks.status == KVF_OK ? status : ranks.status;
    }
    return ranks;
}

static void finish(struct ranks *ranks, const struct transfer *transfer)
{
    if (transfer->is_cancelled) {
        thread_sleep(draw_scaled(1, NS_PER_MS));
    }
    for (struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++) {
        if (rank->op && transfer->is_cancelled) {
            kvf_op_cancel(rank->op);
        }
        kvf_status status = rank->op ? kvf_op_wait(rank->op) : KVF_NO_MEMORY;
        rank->done_token = rank->op ? kvf_op_done_token(rank->op) : 0;
        REQUIRE(status != KVF_OK || rank->done_token == transfer->end_token, "it is not all done");
        REQUIRE(status != KVF_INVALID && status != KVF_UNSUPPORTED, "%s", kvf_last_error());
        ranks->status = ranks->status == KVF_OK ? status : ranks->status;
        kvf_op_free(rank->op);
        kvf_pages_free(rank->pages);
    }
    stopwatch_check(ranks->stopwatch, transfer->timeout_ms, "a transfer");
}

// ---- The pages ----

#define FOR_EACH_PLACE(place)                                                                      \
    for ((place).layer = 0; (place).layer < LAYERS; (place).layer++)                               \
        for ((place).head = 0; (place).head < HEADS; (place).head++)                               \
            for ((place).token = 0; (place).token < MAX_TOKENS; (place).token++)

static struct entry *entry_at(struct caller *caller, struct place place)
{
    int32_t block = caller->blocks[place.token / BLOCK_TOKENS];
    return &caller->pages[place.layer][block][place.token % BLOCK_TOKENS][place.head];
}

static bool is_all(const void *memory, size_t size, uint8_t value)
{
    const uint8_t *bytes = memory;
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static void require_poison(const struct caller *caller)
{
    REQUIRE(is_all(caller->pages, sizeof caller->pages, POISON), "released pages were written to");
}

static const struct rank *rank_at(const struct ranks *ranks, struct place place)
{
    for (const struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++) {
        if (place.layer - rank->first_layer < rank->layer_count &&
            place.head - rank->first_head < rank->head_count) {
            return rank;
        }
    }
    return NULL;
}

// What a load has not vouched for may be untouched or zeroed, but never wrong.
static void check_pages(struct caller *caller, const struct transfer *transfer,
                        const struct ranks *ranks)
{
    uint32_t checked_stamp = 0;
    struct place place;
    FOR_EACH_PLACE(place) {
        const struct entry *entry = entry_at(caller, place);
        const struct rank *rank = rank_at(ranks, place);
        bool is_asked =
            rank && place.token >= transfer->first_token && place.token < transfer->end_token;
        bool is_done = is_asked && place.token < rank->done_token;
        if (!is_done && (is_all(entry, sizeof *entry, POISON) ||
                         (is_asked && is_all(entry, sizeof *entry, 0)))) {
            continue;
        }
        struct entry right = text_entry(&caller->text, place, entry_stamp(entry));
        REQUIRE(is_asked && memcmp(entry, &right, sizeof right) == 0,
                "wrong bytes in layer %u, head %u, token %u", place.layer, place.head, place.token);
        if (entry_stamp(entry) != checked_stamp) {
            checked_stamp = entry_stamp(entry);
            model_check_served(checked_stamp, caller->machine, ranks->stopwatch.began_ns);
        }
    }
}

kvf_status caller_store(struct caller *caller, struct transfer *transfer)
{
    require_poison(caller);
    transfer->stamp = model_begin_store(&caller->text);
    note("store %u of %s, from %u", transfer->stamp, text_name(&caller->text).text,
         transfer->first_token);
    struct place place;
    FOR_EACH_PLACE(place) {
        if (place.token < transfer->end_token) {
            *entry_at(caller, place) = text_entry(&caller->text, place, transfer->stamp);
        }
    }
    struct ranks ranks = submit(caller, transfer, kvf_store);
    model_store_submitted(transfer->stamp);
    finish(&ranks, transfer);
    memset(caller->pages, POISON, sizeof caller->pages);
    note("store %u: %s", transfer->stamp, kvf_status_name(ranks.status));
    tally(ranks.status == KVF_OK ? "stores that succeeded" : "stores that failed", 1);
    return ranks.status;
}

kvf_status caller_load(struct caller *caller, const struct transfer *transfer)
{
    require_poison(caller);
    struct ranks ranks = submit(caller, transfer, kvf_load);
    finish(&ranks, transfer);
    note("load of %s, %u to %u: %s", text_name(&caller->text).text, transfer->first_token,
         transfer->end_token, kvf_status_name(ranks.status));
    tally(ranks.status == KVF_OK        ? "loads that succeeded"
          : ranks.status == KVF_CORRUPT ? "loads that failed a checksum"
                                        : "loads that failed otherwise",
          1);
    check_pages(caller, transfer, &ranks);
    memset(caller->pages, POISON, sizeof caller->pages);
    return ranks.status;
}

void caller_require_store(struct caller *caller, const char *why)
{
    struct transfer transfer = {.end_token = caller->text.length,
                                .timeout_ms = AMPLE_TIMEOUT_MS,
                                .flags = KVF_TRANSFER_WAIT_FOR_ROOM};
    kvf_status status = caller_store(caller, &transfer);
    REQUIRE(status == KVF_OK, "%s: a store ended as '%s'", why, kvf_status_name(status));
}

void caller_require_hit(struct caller *caller, uint32_t lookup_flags, const char *why)
{
    kvf_match match = caller_look_up(caller, AMPLE_TIMEOUT_MS, lookup_flags);
    REQUIRE(match.tokens == caller->text.length, "%s: only %u tokens of %s were found", why,
            match.tokens, text_name(&caller->text).text);
    struct transfer transfer = {.end_token = match.tokens, .timeout_ms = AMPLE_TIMEOUT_MS};
    kvf_status status = caller_load(caller, &transfer);
    REQUIRE(status == KVF_OK, "%s: a load ended as '%s'", why, kvf_status_name(status));
}
