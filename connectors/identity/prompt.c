#include "connectors/identity/prompt.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/params.h"
#include "base/status.h"

enum {
    MAX_PROMPT_TOKENS = 1 << 27
};

// Hashed as it stands, into the chunk of its first token. The chain carries it on from there.
struct extra {
    uint32_t first_token;
    uint32_t token_count;
    kvf_digest content;
};

kvf_status kvf_prompt_create(kvf_namespace *space, const kvf_prompt_params *params,
                             kvf_prompt **created)
{
    kvf_prompt_params own = {0};
    TRY(params ? PARAMS_READ(&own, params) : KVF_OK);
    if (!space || (own.adapter == NULL && own.adapter_bytes > 0)) {
        return FAIL(KVF_INVALID, "%s is NULL", space ? "adapter" : "the namespace");
    }
    if (own.adapter && own.adapter_bytes == 0) {
        return FAIL(KVF_INVALID, "adapter is set, but adapter_bytes is 0");
    }
    kvf_prompt *prompt = calloc(1, sizeof *prompt);
    if (!prompt) {
        return FAIL_NO_MEMORY();
    }
    prompt->space = namespace_retain(space);
    prompt->origin = origin_of(own.tenant, own.salt);

    struct hasher hasher = hasher_start("kvferry root 1");
    hasher_add(&hasher, &space->shape.id, sizeof space->shape.id);
    hasher_add(&hasher, &prompt->origin.salt, sizeof prompt->origin.salt);
    hasher_add_field(&hasher, own.adapter, own.adapter_bytes);
    kvf_digest root = hasher_finish(&hasher);
    BUFFER_PUSH(&prompt->keys, root);
    if (prompt->keys.failed) {
        kvf_prompt_free(prompt);
        return FAIL_NO_MEMORY();
    }
    *created = prompt;
    return KVF_OK;
}

void kvf_prompt_free(kvf_prompt *prompt)
{
    if (!prompt) {
        return;
    }
    kvf_namespace_free(prompt->space);
    buffer_free(&prompt->tokens);
    buffer_free(&prompt->extras);
    buffer_free(&prompt->keys);
    free(prompt);
}

uint32_t kvf_prompt_length(const kvf_prompt *prompt)
{
    if (prompt->is_foreign) {
        size_t chunk_count = BUFFER_COUNT(prompt->keys, kvf_digest) - 1;
        return (uint32_t)chunk_count * prompt->space->shape.chunk_tokens;
    }
    return (uint32_t)BUFFER_COUNT(prompt->tokens, uint32_t);
}

kvf_status kvf_prompt_append(kvf_prompt *prompt, const uint32_t *tokens, size_t count)
{
    if (!tokens && count > 0) {
        return FAIL(KVF_INVALID, "tokens is NULL");
    }
    if (prompt->is_foreign && count > 0) {
        return FAIL(KVF_INVALID, "a prompt of keys takes no tokens");
    }
    if (count > MAX_PROMPT_TOKENS - kvf_prompt_length(prompt)) {
        return FAIL(KVF_INVALID, "a prompt has at most %d tokens", MAX_PROMPT_TOKENS);
    }
    buffer_append(&prompt->tokens, tokens, count * sizeof *tokens);
    return prompt->tokens.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status check_foreign_keys(const kvf_prompt *prompt, const kvf_digest *keys, size_t count)
{
    if (!keys) {
        return FAIL(KVF_INVALID, "keys is NULL");
    }
    if (prompt->tokens.size > 0 || prompt->extras.size > 0) {
        return FAIL(KVF_INVALID, "a prompt of tokens or extras takes no keys");
    }
    if (count >
        (MAX_PROMPT_TOKENS - kvf_prompt_length(prompt)) / prompt->space->shape.chunk_tokens) {
        return FAIL(KVF_INVALID, "a prompt has at most %d tokens", MAX_PROMPT_TOKENS);
    }
    return KVF_OK;
}

// The root goes into every key, since no parent carries it there.
kvf_status kvf_prompt_append_keys(kvf_prompt *prompt, const kvf_digest *keys, size_t count)
{
    if (count == 0) {
        return KVF_OK;
    }
    TRY(check_foreign_keys(prompt, keys, count));
    size_t old_size = prompt->keys.size;
    kvf_digest *added = buffer_extend(&prompt->keys, count * sizeof *keys);
    if (!added) {
        return FAIL_NO_MEMORY();
    }
    struct hasher rooted = hasher_start("kvferry foreign key 1");
    hasher_add(&rooted, prompt->keys.data, sizeof(kvf_digest));
    for (size_t i = 0; i < count; i++, added++) {
        struct hasher hasher = rooted;
        hasher_add(&hasher, &keys[i], sizeof *keys);
        *added = hasher_finish(&hasher);
        if (digest_equal(added, added - 1)) {
            prompt->keys.size = old_size;
            return FAIL(KVF_INVALID, "key %zu repeats the key before it", i);
        }
    }
    prompt->is_foreign = true;
    return KVF_OK;
}

static bool comes_before(const struct extra *a, const struct extra *b)
{
    return a->first_token != b->first_token ? a->first_token < b->first_token
                                            : memcmp(a, b, sizeof *a) < 0;
}

// How many of the prompt's extras come before this one.
static size_t count_before(const kvf_prompt *prompt, const struct extra *extra)
{
    const struct extra *extras = prompt->extras.data;
    size_t low = 0;
    size_t high = BUFFER_COUNT(prompt->extras, struct extra);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (comes_before(&extras[middle], extra)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

kvf_status kvf_prompt_add_extra(kvf_prompt *prompt, uint32_t first_token, uint32_t token_count,
                                const void *content, size_t content_bytes)
{
    if (!content || content_bytes == 0 || token_count == 0) {
        return FAIL(KVF_INVALID, "an extra needs content and at least one token");
    }
    if (prompt->is_foreign) {
        return FAIL(KVF_INVALID, "a prompt of keys takes no extras");
    }
    struct hasher hasher = hasher_start("kvferry extra 1");
    hasher_add(&hasher, content, content_bytes);
    struct extra extra = {first_token, token_count, hasher_finish(&hasher)};
    size_t position = count_before(prompt, &extra);
    size_t later_count = BUFFER_COUNT(prompt->extras, struct extra) - position;
    if (!buffer_extend(&prompt->extras, sizeof extra)) {
        return FAIL_NO_MEMORY();
    }
    struct extra *place = (struct extra *)prompt->extras.data + position;
    memmove(place + 1, place, later_count * sizeof extra);
    *place = extra;

    size_t unaffected_keys = 1 + (size_t)first_token / prompt->space->shape.chunk_tokens;
    prompt->keys.size = MIN(prompt->keys.size, unaffected_keys * sizeof(kvf_digest));
    return KVF_OK;
}

static kvf_digest hash_chunk(const kvf_prompt *prompt, const kvf_digest *parent,
                             uint32_t first_token, uint32_t end_token)
{
    size_t first_extra = count_before(prompt, &(struct extra){.first_token = first_token});
    size_t end_extra = count_before(prompt, &(struct extra){.first_token = end_token});
    uint32_t counts[] = {(uint32_t)(end_extra - first_extra), end_token - first_token};

    struct hasher hasher = hasher_start_plain();
    hasher_add(&hasher, parent, sizeof *parent);
    hasher_add(&hasher, (const uint32_t *)prompt->tokens.data + first_token,
               counts[1] * sizeof(uint32_t));
    if (counts[0] > 0) {
        hasher_add(&hasher, (const struct extra *)prompt->extras.data + first_extra,
                   counts[0] * sizeof(struct extra));
    }
    hasher_add(&hasher, counts, sizeof counts);
    return hasher_finish(&hasher);
}

const kvf_digest *prompt_chain(kvf_prompt *prompt, uint32_t chunk_count)
{
    uint32_t chunk_tokens = prompt->space->shape.chunk_tokens;
    ASSERT(chunk_count <= kvf_prompt_length(prompt) / chunk_tokens);
    // A prompt that lost tokens or an extra to lack of memory must never yield a key.
    if (prompt->tokens.failed || prompt->extras.failed) {
        return NULL;
    }
    for (uint32_t next = (uint32_t)BUFFER_COUNT(prompt->keys, kvf_digest) - 1;
         next < chunk_count && !prompt->keys.failed; next++) {
        const kvf_digest *parent = (const kvf_digest *)prompt->keys.data + next;
        kvf_digest key = hash_chunk(prompt, parent, next * chunk_tokens, (next + 1) * chunk_tokens);
        BUFFER_PUSH(&prompt->keys, key);
    }
    return prompt->keys.failed ? NULL : prompt->keys.data;
}

kvf_status prompt_check_end(const kvf_prompt *prompt, uint32_t end_token)
{
    if (end_token > kvf_prompt_length(prompt)) {
        return FAIL(KVF_INVALID, "token %u is past the prompt's %u", end_token,
                    kvf_prompt_length(prompt));
    }
    if (prompt->is_foreign && end_token % prompt->space->shape.chunk_tokens != 0) {
        return FAIL(KVF_INVALID, "a prompt of keys has only whole chunks: none ends at token %u",
                    end_token);
    }
    return KVF_OK;
}

kvf_status kvf_prompt_key(kvf_prompt *prompt, uint32_t end_token, kvf_digest *key)
{
    TRY(prompt_check_end(prompt, end_token));
    uint32_t chunk_tokens = prompt->space->shape.chunk_tokens;
    uint32_t full_count = end_token / chunk_tokens;
    const kvf_digest *chain = prompt_chain(prompt, full_count);
    if (!chain) {
        return FAIL_NO_MEMORY();
    }
    *key = end_token % chunk_tokens == 0
               ? chain[full_count]
               : hash_chunk(prompt, &chain[full_count], full_count * chunk_tokens, end_token);
    return KVF_OK;
}

uint16_t prompt_anchor(const kvf_prompt *prompt, uint32_t end_token)
{
    uint32_t full_count = prompt->is_foreign ? 0 : end_token / prompt->space->shape.chunk_tokens;
    uint32_t place = full_count == 0 ? 0 : 1U << ((31 - __builtin_clz(full_count)) & ~1);
    ASSERT(place < BUFFER_COUNT(prompt->keys, kvf_digest));
    uint16_t anchor = 0;
    memcpy(&anchor, (const kvf_digest *)prompt->keys.data + place, sizeof anchor);
    return anchor;
}

kvf_status prompt_list_keys(kvf_prompt *prompt, uint32_t end_token, struct buffer *keys)
{
    kvf_digest last;
    TRY(kvf_prompt_key(prompt, end_token, &last));
    size_t chunk_count = divide_up(end_token, prompt->space->shape.chunk_tokens);
    ASSERT(chunk_count > 0);
    buffer_append(keys, (const kvf_digest *)prompt->keys.data + 1, (chunk_count - 1) * sizeof last);
    BUFFER_PUSH(keys, last);
    return keys->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void prompt_note_end(kvf_prompt *prompt, uint32_t end_token)
{
    if (end_token % prompt->space->shape.chunk_tokens != 0) {
        prompt->tail_end = end_token;
    }
}
