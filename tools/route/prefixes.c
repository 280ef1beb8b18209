#include "tools/route/prefixes.h"

#include <xxhash.h>

struct chain {
    uint64_t hash;
    struct buffer *hashes;
};

static void add_bytes(struct chain *chain, const void *bytes, size_t size_bytes)
{
    chain->hash = XXH3_64bits_withSeed(bytes, size_bytes, chain->hash);
}

static void mark(struct chain *chain)
{
    if (BUFFER_COUNT(*chain->hashes, uint64_t) < MAX_PREFIXES) {
        BUFFER_PUSH(chain->hashes, chain->hash);
    }
}

static int add_dumped(const char *bytes, size_t size_bytes, void *chain)
{
    add_bytes(chain, bytes, size_bytes);
    return 0;
}

// For what is shared as a whole or not at all. An absent value is the same as null.
static void add_value(struct chain *chain, const json_t *value)
{
    json_dump_callback(value ? value : json_null(), add_dumped, chain,
                       JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);
}

static void add_text(struct chain *chain, const json_t *string)
{
    const char *text = json_string_value(string);
    size_t size_bytes = json_string_length(string);
    for (size_t at = 0; at < size_bytes; at += PREFIX_BLOCK_BYTES) {
        add_bytes(chain, text + at, MIN(PREFIX_BLOCK_BYTES, size_bytes - at));
        mark(chain);
    }
}

static void add_ids(struct chain *chain, const json_t *ids)
{
    uint32_t block[PREFIX_BLOCK_TOKENS];
    size_t id_count = json_array_size(ids);
    for (size_t at = 0; at < id_count; at += COUNT_OF(block)) {
        size_t count = MIN(COUNT_OF(block), id_count - at);
        for (size_t i = 0; i < count; i++) {
            block[i] = (uint32_t)json_integer_value(json_array_get(ids, at + i));
        }
        add_bytes(chain, block, count * sizeof *block);
        mark(chain);
    }
}

// A batch goes where its first prompt would.
static void add_prompt(struct chain *chain, const json_t *prompt)
{
    const json_t *first = json_array_get(prompt, 0);
    if (json_is_string(first) || json_is_array(first)) {
        prompt = first;
    }
    if (json_is_string(prompt)) {
        add_text(chain, prompt);
    } else {
        add_ids(chain, prompt);
    }
}

static void add_message(struct chain *chain, const json_t *message)
{
    const json_t *content = json_object_get(message, "content");
    add_value(chain, json_object_get(message, "role"));
    add_text(chain, content);
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        const json_t *text = json_object_get(part, "text");
        if (json_is_string(text)) {
            add_text(chain, text);
        } else {
            add_value(chain, part);
            mark(chain);
        }
    }
    const json_t *calls = json_object_get(message, "tool_calls");
    if (json_array_size(calls) > 0) {
        add_value(chain, calls);
        mark(chain);
    }
}

void prefixes_read(const json_t *request, struct buffer *hashes)
{
    struct chain chain = {.hashes = hashes};
    add_value(&chain, json_object_get(request, "model"));
    add_value(&chain, json_object_get(request, "cache_salt"));
    const json_t *tools = json_object_get(request, "tools");
    if (json_array_size(tools) > 0) {
        add_value(&chain, tools);
        mark(&chain);
    }
    const json_t *messages = json_object_get(request, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        add_message(&chain, json_array_get(messages, i));
    }
    add_prompt(&chain, json_object_get(request, "prompt"));
}
