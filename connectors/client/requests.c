// The calls that are one request and its reply: hold, flush, stat and purge.
#include "base/clock.h"
#include "base/digest.h"
#include "base/params.h"
#include "base/status.h"
#include "connectors/client/client.h"
#include "connectors/identity/prompt.h"

enum {
    DEFAULT_PURGE_TIMEOUT_MS = 60 * 1000
};

// Frees the request.
static kvf_status call_for_status(kvf_client *client, enum message_type type,
                                  struct buffer *request, uint32_t timeout_ms)
{
    struct buffer reply = {0};
    kvf_status status = client_call(client, type, request, deadline_after_ms(timeout_ms), &reply);
    buffer_free(request);
    buffer_free(&reply);
    return status;
}

kvf_status kvf_hold(kvf_client *client, kvf_prompt *prompt, const kvf_hold_params *params)
{
    kvf_hold_params own;
    TRY(PARAMS_READ(&own, params));
    if (!client || !prompt || own.id == 0 || own.end_token == 0) {
        return FAIL(KVF_INVALID, "a hold needs a client, a prompt, an id and an end_token");
    }
    uint32_t chunk_count = (uint32_t)divide_up(own.end_token, prompt->space->shape.chunk_tokens);
    struct hold_request head = {.id = own.id, .key_count = chunk_count};
    struct buffer request = {0};
    BUFFER_PUSH(&request, head);
    kvf_status status = prompt_list_keys(prompt, own.end_token, &request);
    if (status != KVF_OK) {
        buffer_free(&request);
        return status;
    }
    uint32_t timeout_ms = own.timeout_ms ? own.timeout_ms : DEFAULT_LOOKUP_TIMEOUT_MS;
    status = call_for_status(client, MESSAGE_HOLD, &request, timeout_ms);
    if (status == KVF_TIMEOUT) {
        kvf_unhold(client, own.id); // the store will come to the request in the end
    }
    return status;
}

void kvf_unhold(kvf_client *client, uint64_t id)
{
    client_tell(client, MESSAGE_UNHOLD, &id, sizeof id);
}

kvf_status kvf_client_flush(kvf_client *client, uint32_t timeout_ms)
{
    return call_for_status(client, MESSAGE_FLUSH, &(struct buffer){0}, timeout_ms);
}

kvf_status kvf_client_stat(kvf_client *client, uint32_t timeout_ms, char **json)
{
    struct buffer reply = {0};
    kvf_status status = client_call(client, MESSAGE_STAT, &(struct buffer){0},
                                    deadline_after_ms(timeout_ms), &reply);
    buffer_append(&reply, "", 1);
    if (status != KVF_OK || reply.failed) {
        buffer_free(&reply);
        return status != KVF_OK ? status : FAIL_NO_MEMORY();
    }
    *json = reply.data;
    return KVF_OK;
}

static kvf_status choose_target(const kvf_purge_params *params, kvf_digest *target)
{
    if (params->all + (params->namespace_id != NULL) + (params->tenant || params->salt) != 1) {
        return FAIL(KVF_INVALID, "a purge takes just one of: all, a namespace, a tenant or salt");
    }
    if (params->namespace_id && digest_is_zero(params->namespace_id)) {
        return FAIL(KVF_INVALID, "the namespace's id is all zeros");
    }
    struct origin origin = origin_of(params->tenant, params->salt);
    if (params->all || params->namespace_id) {
        *target = params->all ? (kvf_digest){0} : *params->namespace_id;
    } else {
        *target = params->salt ? origin.salt : purge_target_of_tenant(origin.tenant);
    }
    return KVF_OK;
}

kvf_status kvf_client_purge(kvf_client *client, const kvf_purge_params *params,
                            uint64_t *chunk_count)
{
    kvf_purge_params own;
    TRY(PARAMS_READ(&own, params));
    struct purge_request body = {.is_local = own.local};
    TRY(choose_target(&own, &body.target));
    struct buffer request = {.data = &body, .size = sizeof body};
    struct buffer reply = {0};
    uint64_t deadline_ns =
        deadline_after_ms(own.timeout_ms ? own.timeout_ms : DEFAULT_PURGE_TIMEOUT_MS);
    kvf_status status = client_call(client, MESSAGE_PURGE, &request, deadline_ns, &reply);
    if (chunk_count) {
        *chunk_count =
            status == KVF_OK && reply.size >= sizeof *chunk_count ? *(uint64_t *)reply.data : 0;
    }
    if (own.missed_nodes) {
        bool has_text = status == KVF_OK && reply.size > sizeof *chunk_count;
        *own.missed_nodes = has_text ? strndup((char *)reply.data + sizeof *chunk_count,
                                               reply.size - sizeof *chunk_count)
                                     : NULL;
        status = has_text && !*own.missed_nodes ? FAIL_NO_MEMORY() : status;
    }
    buffer_free(&reply);
    return status;
}
