// Names the runs that a load of a prompt will need, for the store to bring into RAM.
#include "base/params.h"
#include "base/status.h"
#include "connectors/client/client.h"
#include "connectors/identity/prompt.h"

static bool is_needed(const struct group *group, uint32_t chunk_end, uint32_t end_token)
{
    switch (group->attention) {
    case KVF_ATTENTION_SLIDING:
        return chunk_end > window_start(group, end_token);
    case KVF_ATTENTION_STATE:
        return chunk_end == end_token;
    default:
        return true;
    }
}

static kvf_status list_runs(kvf_prompt *prompt, const kvf_prefetch_params *params,
                            struct buffer *runs)
{
    const kvf_namespace *space = prompt->space;
    uint32_t chunk_tokens = space->shape.chunk_tokens;
    for (uint32_t start = (uint32_t)round_down(params->first_token, chunk_tokens), end;
         start < params->end_token; start = end) {
        end = start + MIN(chunk_tokens, params->end_token - start);
        struct shard_run run = {.token_count = (uint16_t)(end - start)};
        TRY(kvf_prompt_key(prompt, end, &run.key));
        run.anchor = prompt_anchor(prompt, end);
        for (; run.group < space->shape.group_count; run.group++) {
            run.head_count = space->shape.groups[run.group].head_count;
            run.layer_count = space->shape.groups[run.group].layer_count;
            if (is_needed(&space->groups[run.group], end, params->end_token)) {
                BUFFER_PUSH(runs, run);
            }
        }
    }
    return runs->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

kvf_status kvf_prefetch(kvf_client *client, kvf_prompt *prompt, const kvf_prefetch_params *params)
{
    kvf_prefetch_params own = {0};
    TRY(params ? PARAMS_READ(&own, params) : KVF_OK);
    if (!client || !prompt) {
        return FAIL(KVF_INVALID, "the %s is NULL", client ? "prompt" : "client");
    }
    uint32_t length = kvf_prompt_length(prompt);
    if (own.end_token > length || own.first_token > (own.end_token ? own.end_token : length)) {
        return FAIL(KVF_INVALID, "tokens %u to %u are no range of a prompt of %u", own.first_token,
                    own.end_token ? own.end_token : length, length);
    }
    const kvf_namespace *space = prompt->space;
    own.end_token = own.end_token ? own.end_token : length - length % space->shape.chunk_tokens;
    if (own.first_token >= own.end_token) {
        return KVF_OK;
    }
    struct prefetch_request request = {
        .run_bytes = divide_up(namespace_kv_bytes(space, space->shape.chunk_tokens),
                               space->shape.group_count)};
    struct buffer body = {0};
    BUFFER_PUSH(&body, request);
    kvf_status status = list_runs(prompt, &own, &body);
    if (status == KVF_OK) {
        size_t run_bytes = MIN(body.size, MAX_BODY_BYTES) - sizeof request;
        request.run_count = (uint32_t)(run_bytes / sizeof(struct shard_run));
        *(struct prefetch_request *)body.data = request;
        client_tell(client, MESSAGE_PREFETCH, body.data, sizeof request + run_bytes);
    }
    buffer_free(&body);
    return status;
}
