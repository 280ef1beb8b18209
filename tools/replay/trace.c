#include "tools/replay/trace.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>
#include <xxhash.h>

#include "base/status.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct name {
    uint64_t hash; // of the ids up to the block
    uint32_t block;
};

// An open hash table, at most half full.
struct names {
    struct name *items;
    size_t capacity;
};

static struct name *find_name(const struct names *names, uint64_t hash)
{
    size_t at = hash % names->capacity;
    while (names->items[at].block != 0 && names->items[at].hash != hash) {
        at = (at + 1) % names->capacity;
    }
    return &names->items[at];
}

static kvf_status grow(struct names *names)
{
    struct names grown = {.capacity = MAX(2 * names->capacity, 1024)};
    grown.items = calloc(grown.capacity, sizeof *grown.items);
    TRY(grown.items ? KVF_OK : FAIL_NO_MEMORY());
    for (size_t i = 0; i < names->capacity; i++) {
        if (names->items[i].block != 0) {
            *find_name(&grown, names->items[i].hash) = names->items[i];
        }
    }
    free(names->items);
    *names = grown;
    return KVF_OK;
}

static kvf_status add_block(struct trace *trace, struct names *names, uint64_t hash)
{
    if (trace->block_count == INT32_MAX) {
        return FAIL(KVF_INVALID, "the trace has more than %d distinct blocks", INT32_MAX);
    }
    TRY(trace->block_count >= names->capacity / 2 ? grow(names) : KVF_OK);
    struct name *name = find_name(names, hash);
    if (name->block == 0) {
        *name = (struct name){hash, ++trace->block_count};
    }
    BUFFER_PUSH(&trace->blocks, name->block);
    return KVF_OK;
}

static kvf_status add_request(struct trace *trace, struct names *names, const json_t *request)
{
    const json_t *length = json_object_get(request, "input_length");
    const json_t *ids = json_object_get(request, "hash_ids");
    if (!json_is_integer(length) || json_integer_value(length) < 0 ||
        json_integer_value(length) > UINT32_MAX) {
        return FAIL(KVF_INVALID, "it needs an input_length, as a whole number of tokens");
    }
    if (!json_is_array(ids)) {
        return FAIL(KVF_INVALID, "it needs hash_ids, as a list of whole numbers");
    }
    uint64_t token_count = (uint64_t)json_integer_value(length);
    uint64_t whole_count = token_count / trace->block_tokens;
    size_t id_count = json_array_size(ids);
    if (id_count < whole_count || id_count > whole_count + 1) {
        return FAIL(KVF_INVALID,
                    "%zu hash_ids do not fit an input_length of %" PRIu64 " in blocks of %" PRIu64
                    " tokens (--block-tokens)",
                    id_count, token_count, trace->block_tokens);
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < id_count; i++) {
        if (!json_is_integer(json_array_get(ids, i))) {
            return FAIL(KVF_INVALID, "hash_ids[%zu] is not a whole number", i);
        }
        json_int_t id = json_integer_value(json_array_get(ids, i));
        hash = XXH3_64bits_withSeed(&id, sizeof id, hash);
        TRY(i < whole_count ? add_block(trace, names, hash) : KVF_OK);
    }
    size_t end = BUFFER_COUNT(trace->blocks, uint32_t);
    BUFFER_PUSH(&trace->ends, end);
    trace->token_count += token_count;
    trace->longest_count = MAX(trace->longest_count, (uint32_t)whole_count);
    return trace->blocks.failed || trace->ends.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status add_line(struct trace *trace, struct names *names, const char *line,
                           size_t length)
{
    if (strspn(line, " \t\r\n") == length) {
        return KVF_OK;
    }
    json_error_t error;
    json_t *request = json_loadb(line, length, JSON_ALLOW_NUL, &error);
    kvf_status status = request ? add_request(trace, names, request)
                                : FAIL(KVF_INVALID, "it is not a JSON object: %s", error.text);
    json_decref(request);
    return status;
}

kvf_status trace_read(const char *path, uint64_t block_tokens, struct trace *trace)
{
    *trace = (struct trace){.block_tokens = block_tokens};
    FILE *file = fopen(path, "re");
    TRY(file ? KVF_OK : FAIL(KVF_INVALID, "cannot open %s: %s", path, error_text(errno)));
    struct names names = {0};
    char *line = NULL;
    size_t capacity = 0;
    uint64_t number = 0;
    kvf_status status = KVF_OK;
    for (ssize_t length; status == KVF_OK && (length = getline(&line, &capacity, file)) > 0;) {
        size_t mark_bytes = strlen(BYTE_ORDER_MARK);
        size_t start = strncmp(line, BYTE_ORDER_MARK, mark_bytes) == 0 ? mark_bytes : 0;
        number++;
        status = add_line(trace, &names, line + start, (size_t)length - start);
    }
    if (status != KVF_OK) {
        set_last_error("%s, line %" PRIu64 ": %s", path, number, kvf_last_error());
    } else if (ferror(file)) {
        status = FAIL(KVF_INVALID, "cannot read %s: %s", path, error_text(errno));
    } else if (trace->ends.size == 0) {
        status = FAIL(KVF_INVALID, "%s has no request", path);
    }
    free(line);
    free(names.items);
    fclose(file);
    return status;
}

void trace_free(struct trace *trace)
{
    buffer_free(&trace->blocks);
    buffer_free(&trace->ends);
}

size_t trace_request_count(const struct trace *trace)
{
    return BUFFER_COUNT(trace->ends, size_t);
}

struct trace_request trace_request(const struct trace *trace, size_t index)
{
    const size_t *ends = trace->ends.data;
    size_t start = index > 0 ? ends[index - 1] : 0;
    uint32_t count = (uint32_t)(ends[index] - start);
    return (struct trace_request){count > 0 ? (const uint32_t *)trace->blocks.data + start : NULL,
                                  count};
}

double trace_hit_rate(const struct trace *trace, uint64_t hit_blocks)
{
    return (double)(hit_blocks * trace->block_tokens) / (double)MAX(trace->token_count, 1);
}
