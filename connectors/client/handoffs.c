// Hand-offs. The stores do the work, and this side keeps their news.
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/params.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/client/client.h"
#include "connectors/identity/prompt.h"

enum {
    DEFAULT_TIMEOUT_MS = 30 * 1000,
    FIRST_ANSWER_MS = 2000, // the store answers at once, so one that takes this long is frozen
};

struct kvf_handoff {
    // Fixed.
    kvf_client *client;
    uint32_t timeout_ms;
    uint32_t chunk_tokens;
    uint32_t end_token;
    bool is_give;

    // Under the client's lock.
    LIST_ENTRY(kvf_handoff) link;
    uint64_t request_id; // 0 once the store has no more to hear of it
    uint64_t deadline_ns;
    kvf_status status;
    kvf_handoff_state state;
    char why[192];
};

static void end_with(kvf_handoff *handoff, kvf_status status, const char *why)
{
    handoff->status = status;
    snprintf(handoff->why, sizeof handoff->why, "%s", why ? why : "");
    pthread_cond_broadcast(&handoff->client->changed);
}

static void say_last(kvf_handoff *handoff, enum message_type type)
{
    if (handoff->request_id != 0) {
        wire_put(&handoff->client->output, type, handoff->request_id, NULL, 0);
        link_send(handoff->client);
        handoff->request_id = 0;
    }
}

void handoffs_take_news(kvf_client *client, struct message *reply)
{
    kvf_handoff *handoff = LIST_FIRST(&client->handoffs);
    while (handoff && handoff->request_id != reply->frame.id) {
        handoff = LIST_NEXT(handoff, link);
    }
    if (!handoff || handoff->status != KVF_PENDING) {
        return;
    }
    if (reply->frame.status != KVF_OK) {
        end_with(handoff, reply->frame.status, message_take_text(reply));
        return;
    }
    const struct handoff_news *news = MESSAGE_TAKE(reply, struct handoff_news, 1);
    const char *node = news ? message_take_text(reply) : NULL;
    if (!node) {
        end_with(handoff, KVF_IO_ERROR, "the store's reply is malformed");
        return;
    }
    uint64_t ready_tokens = (uint64_t)news->ready_count * handoff->chunk_tokens;
    handoff->state.tokens = (uint32_t)MIN(ready_tokens, handoff->end_token);
    handoff->state.peer_tokens = news->peer_tokens;
    snprintf(handoff->state.node, sizeof handoff->state.node, "%s", node);
    // The store keeps a take's time, so that a frozen engine holds no lease.
    handoff->deadline_ns = deadline_after_ms(handoff->timeout_ms) +
                           (handoff->is_give ? 0 : FIRST_ANSWER_MS * NS_PER_MS);
    if (news->is_over) {
        end_with(handoff, KVF_OK, NULL);
    }
}

void handoffs_fail(kvf_client *client)
{
    kvf_handoff *handoff;
    LIST_FOREACH(handoff, &client->handoffs, link) {
        handoff->request_id = 0;
        if (handoff->status == KVF_PENDING) {
            end_with(handoff, KVF_UNAVAILABLE, "the store went away");
        }
    }
}

// What a decode that goes on from the last token needs. A giver stores sliding layers throughout,
// so those count in full against the budget.
static struct handoff_request describe(const kvf_handoff_params *params)
{
    const kvf_namespace *space = params->prompt->space;
    uint32_t chunk_tokens = space->shape.chunk_tokens;
    uint32_t last_token = params->end_token - 1;
    struct handoff_request request = {
        .id = params->id,
        .key_count = last_token / chunk_tokens + 1,
        .group_count = space->shape.group_count,
        .timeout_ms = params->timeout_ms,
        .flags = params->flags,
    };
    for (uint32_t i = 0; i < space->shape.group_count; i++) {
        const struct group *group = &space->groups[i];
        if (group->attention == KVF_ATTENTION_SLIDING) {
            request.first_chunks[i] = window_start(group, last_token) / chunk_tokens;
        } else if (group->attention == KVF_ATTENTION_STATE) {
            request.first_chunks[i] = request.key_count - 1;
        }
    }
    request.size_bytes = namespace_kv_bytes(space, params->end_token);
    return request;
}

static kvf_status check(const kvf_client *client, kvf_handoff_params *params, bool is_give)
{
    if (!client || !params->prompt || params->id == 0 || kvf_prompt_length(params->prompt) == 0) {
        return FAIL(KVF_INVALID, "a hand-off needs a client, an id and a prompt with tokens");
    }
    if (!is_give && (!params->node || strlen(params->node) >= KVF_NODE_BYTES)) {
        return FAIL(KVF_INVALID, "a take needs the giver's node, in under %d bytes",
                    KVF_NODE_BYTES);
    }
    TRY(params_check_flags(params->flags, KVF_HANDOFF_EARLY | KVF_HANDOFF_NO_WAIT));
    params->end_token = params->end_token ? params->end_token : kvf_prompt_length(params->prompt);
    params->timeout_ms = params->timeout_ms ? params->timeout_ms : DEFAULT_TIMEOUT_MS;
    return KVF_OK;
}

static kvf_status write_request(const kvf_handoff_params *params, bool is_give, struct buffer *body)
{
    struct handoff_request request = describe(params);
    BUFFER_PUSH(body, request);
    TRY(prompt_list_keys(params->prompt, params->end_token, body));
    if (!is_give) {
        buffer_append(body, params->node, strlen(params->node) + 1);
    }
    if (body->size > MAX_BODY_BYTES) {
        return FAIL(KVF_INVALID, "the prompt has too many chunks for one request");
    }
    return body->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static void send_request(kvf_handoff *handoff, const struct buffer *body)
{
    kvf_client *client = handoff->client;
    pthread_mutex_lock(&client->lock);
    LIST_INSERT_HEAD(&client->handoffs, handoff, link);
    kvf_status status = link_status(client);
    if (status == KVF_OK) {
        handoff->request_id = ++client->last_id;
        wire_put(&client->output, handoff->is_give ? MESSAGE_HANDOFF_GIVE : MESSAGE_HANDOFF_TAKE,
                 handoff->request_id, body->data, body->size);
        link_send(client);
    } else {
        end_with(handoff, status, kvf_last_error());
    }
    pthread_mutex_unlock(&client->lock);
}

static kvf_status start(kvf_client *client, const kvf_handoff_params *params, bool is_give,
                        kvf_handoff **started)
{
    kvf_handoff_params own;
    TRY(PARAMS_READ(&own, params));
    TRY(check(client, &own, is_give));
    struct buffer body = {0};
    kvf_handoff *handoff = malloc(sizeof *handoff);
    kvf_status status = handoff ? write_request(&own, is_give, &body) : FAIL_NO_MEMORY();
    if (status == KVF_OK) {
        *handoff = (kvf_handoff){
            .client = client,
            .timeout_ms = own.timeout_ms,
            .chunk_tokens = own.prompt->space->shape.chunk_tokens,
            .end_token = own.end_token,
            .is_give = is_give,
            .deadline_ns = deadline_after_ms(MIN(own.timeout_ms, FIRST_ANSWER_MS)),
            .status = KVF_PENDING,
        };
        send_request(handoff, &body);
        *started = handoff;
    } else {
        free(handoff);
    }
    buffer_free(&body);
    return status;
}

kvf_status kvf_give(kvf_client *client, const kvf_handoff_params *params, kvf_handoff **handoff)
{
    return start(client, params, true, handoff);
}

kvf_status kvf_take(kvf_client *client, const kvf_handoff_params *params, kvf_handoff **handoff)
{
    return start(client, params, false, handoff);
}

static kvf_status result_of(kvf_handoff *handoff)
{
    if (handoff->status == KVF_PENDING && clock_now_ns() >= handoff->deadline_ns) {
        bool is_queued = handoff->is_give && *handoff->state.node;
        end_with(handoff, KVF_TIMEOUT,
                 is_queued ? "leases that nobody has taken fill --handoff-ram"
                           : "the store does not answer");
        say_last(handoff, MESSAGE_HANDOFF_ABANDON);
    }
    if (handoff->status == KVF_OK || handoff->status == KVF_PENDING) {
        return handoff->status;
    }
    return FAIL(handoff->status, "the %s ended as '%s': %s", handoff->is_give ? "give" : "take",
                kvf_status_name(handoff->status), handoff->why);
}

kvf_status kvf_handoff_poll(kvf_handoff *handoff, kvf_handoff_state *state)
{
    TRY(state ? params_clear(state, "state") : KVF_OK);
    pthread_mutex_lock(&handoff->client->lock);
    kvf_status status = result_of(handoff);
    if (state) {
        params_write(state, &handoff->state, sizeof handoff->state);
    }
    pthread_mutex_unlock(&handoff->client->lock);
    return status;
}

kvf_status kvf_handoff_wait(kvf_handoff *handoff)
{
    kvf_client *client = handoff->client;
    pthread_mutex_lock(&client->lock);
    kvf_status status = KVF_PENDING;
    while ((status = result_of(handoff)) == KVF_PENDING) {
        condition_wait_until(&client->changed, &client->lock, handoff->deadline_ns);
    }
    pthread_mutex_unlock(&client->lock);
    return status;
}

void kvf_handoff_finish(kvf_handoff *handoff)
{
    pthread_mutex_lock(&handoff->client->lock);
    if (handoff->is_give && handoff->status == KVF_OK) {
        say_last(handoff, MESSAGE_HANDOFF_FINISH);
    }
    pthread_mutex_unlock(&handoff->client->lock);
}

void kvf_handoff_free(kvf_handoff *handoff)
{
    if (!handoff) {
        return;
    }
    pthread_mutex_lock(&handoff->client->lock);
    say_last(handoff, MESSAGE_HANDOFF_ABANDON);
    LIST_REMOVE(handoff, link);
    pthread_mutex_unlock(&handoff->client->lock);
    free(handoff);
}
