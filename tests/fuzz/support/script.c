#include "tests/fuzz/support/script.h"

#include <string.h>

enum {
    TIMEOUT_MS = 600 * 1000 // no seed depends on how fast the machine is
};

static const char mark[4] = "STEP";

const struct namespace_shape sample_shape = {
    {{0xee}},
    SAMPLE_CHUNK_TOKENS,
    SAMPLE_GROUPS,
    {{KVF_ATTENTION_FULL, SAMPLE_HEADS, SAMPLE_LAYERS, 0},
     {KVF_ATTENTION_SLIDING, SAMPLE_HEADS, SAMPLE_LAYERS, 0}},
};

const struct origin sample_origin = {{{0xdd}}, 0xcc};

bool take_step(struct input *script, struct cue *cue, struct input *body)
{
    if (script->size == 0) {
        return false;
    }
    take_bytes(script, &(char[sizeof mark]){0}, sizeof mark);
    take_bytes(script, cue, sizeof *cue);
    const uint8_t *next = memmem(script->bytes, script->size, mark, sizeof mark);
    *body = (struct input){script->bytes, next ? (size_t)(next - script->bytes) : script->size};
    *script = (struct input){script->bytes + body->size, script->size - body->size};
    return true;
}

void add_cue(struct buffer *script, unsigned action, uint8_t type, uint8_t id)
{
    BUFFER_PUSH(script, mark);
    APPEND(script, struct cue, (uint8_t)action, type, id, KVF_OK);
}

kvf_digest sample_key(uint8_t chunk)
{
    return (kvf_digest){{(uint8_t)(chunk + 1)}};
}

struct shard_run sample_run(uint8_t chunk, uint16_t group)
{
    return (struct shard_run){.key = sample_key(chunk),
                              .group = group,
                              .head_count = SAMPLE_HEADS,
                              .layer_count = SAMPLE_LAYERS,
                              .token_count = SAMPLE_CHUNK_TOKENS,
                              .counted_tokens = group == 0 ? SAMPLE_CHUNK_TOKENS : 0};
}

void append_keys(struct buffer *script, uint8_t count)
{
    for (uint8_t chunk = 1; chunk <= count; chunk++) {
        kvf_digest key = sample_key(chunk);
        BUFFER_PUSH(script, key);
    }
}

void append_runs(struct buffer *script, uint8_t count)
{
    for (unsigned i = 0; i < count * SAMPLE_GROUPS; i++) {
        struct shard_run run = sample_run((uint8_t)(1 + i / SAMPLE_GROUPS), i % SAMPLE_GROUPS);
        BUFFER_PUSH(script, run);
    }
}

void append_lookup(struct buffer *script, uint8_t count)
{
    kvf_digest root = sample_key(0);
    APPEND(script, struct lookup_request, count + 1U, 1, TAILS_OF_ALL, false);
    BUFFER_PUSH(script, root);
    append_keys(script, count);
    for (unsigned i = 0; i <= count; i++) {
        APPEND(script, uint16_t, 0);
    }
}

void append_reserve(struct buffer *script, uint8_t chunk, uint64_t shard_bytes)
{
    APPEND(script, struct reserve_request, {SAMPLE_GROUPS, TIMEOUT_MS, -1, false}, sample_shape,
           sample_origin, 0, 0);
    for (unsigned group = 0; group < SAMPLE_GROUPS; group++) {
        APPEND(script, struct reserve_run, sample_run(chunk, (uint16_t)group),
               sample_key(chunk - 1), shard_bytes);
    }
    buffer_append(script, "{}", sizeof "{}");
}

void append_fetch(struct buffer *script, uint8_t count)
{
    APPEND(script, struct fetch_request, count * SAMPLE_GROUPS, TIMEOUT_MS, -1, false);
    append_runs(script, count);
}

void append_prefetch(struct buffer *script, uint8_t count)
{
    APPEND(script, struct prefetch_request, PAGE_BYTES, count * SAMPLE_GROUPS, 0);
    append_runs(script, count);
}

void append_handoff(struct buffer *script, uint8_t count, const char *node)
{
    APPEND(script, struct handoff_request, .id = 7, .size_bytes = PAGE_BYTES, .key_count = count,
           .group_count = SAMPLE_GROUPS, .timeout_ms = TIMEOUT_MS);
    append_keys(script, count);
    buffer_append(script, node, node ? strlen(node) + 1 : 0);
}
