// Requests that a caller waits for.
#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/client/client.h"

// On the caller's stack, and in the client's list while it waits.
struct call {
    LIST_ENTRY(call) link;
    uint64_t id;
    kvf_status status;
    struct buffer *reply;
};

static kvf_status explain(const kvf_client *client, kvf_status status, const struct buffer *reply)
{
    if (status == KVF_PENDING) {
        return FAIL(KVF_TIMEOUT, "the store at %s did not answer in time",
                    client->address.sun_path);
    }
    if (status == KVF_UNAVAILABLE) {
        return FAIL(status, "the store at %s went away", client->address.sun_path);
    }
    if (reply->failed) {
        return FAIL_NO_MEMORY();
    }
    if (status != KVF_OK) {
        set_last_error("%.*s", (int)reply->size, reply->data ? (const char *)reply->data : "");
    }
    return status;
}

kvf_status client_call(kvf_client *client, enum message_type type, const struct buffer *request,
                       uint64_t deadline_ns, struct buffer *reply)
{
    if (request->failed) {
        return FAIL_NO_MEMORY();
    }
    if (request->size > MAX_BODY_BYTES) {
        return FAIL(KVF_INVALID, "the prompt has too many chunks for one request");
    }
    buffer_clear(reply);
    pthread_mutex_lock(&client->lock);
    kvf_status status = link_status(client);
    if (status != KVF_OK) {
        pthread_mutex_unlock(&client->lock);
        return status;
    }
    struct call call = {.id = ++client->last_id, .status = KVF_PENDING, .reply = reply};
    LIST_INSERT_HEAD(&client->calls, &call, link);
    wire_put(&client->output, type, call.id, request->data, request->size);
    link_send(client);
    while (call.status == KVF_PENDING &&
           condition_wait_until(&client->changed, &client->lock, deadline_ns)) {
    }
    LIST_REMOVE(&call, link);
    // The store answers a lookup at once, so one that times out says that it may be frozen.
    if (call.status == KVF_PENDING && type == MESSAGE_LOOKUP && client->silent_since_ns == 0) {
        client->silent_since_ns = clock_now_ns();
    }
    pthread_mutex_unlock(&client->lock);
    return explain(client, call.status, reply);
}

void client_tell(kvf_client *client, enum message_type type, const void *body, size_t body_bytes)
{
    pthread_mutex_lock(&client->lock);
    if (client->connected) {
        wire_put(&client->output, type, 0, body, body_bytes);
        link_send(client);
    }
    pthread_mutex_unlock(&client->lock);
}

void calls_take_reply(kvf_client *client, const struct message *reply)
{
    struct call *call;
    LIST_FOREACH(call, &client->calls, link) {
        if (call->id == reply->frame.id && call->status == KVF_PENDING) {
            buffer_append(call->reply, reply->rest, reply->rest_bytes);
            call->status = reply->frame.status;
            pthread_cond_broadcast(&client->changed);
        }
    }
}

void calls_fail(kvf_client *client)
{
    struct call *call;
    LIST_FOREACH(call, &client->calls, link) {
        call->status = call->status == KVF_PENDING ? KVF_UNAVAILABLE : call->status;
    }
    pthread_cond_broadcast(&client->changed);
}
