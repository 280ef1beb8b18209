// The public face of a transfer.
#include "connectors/transfer/op.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/params.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/transfer/mover.h"

enum {
    DEFAULT_TIMEOUT_MS = 30 * 1000,
    KNOWN_FLAGS = KVF_TRANSFER_UNORDERED | KVF_TRANSFER_WAIT_FOR_ROOM | KVF_TRANSFER_BY_LAYER |
                  KVF_TRANSFER_AGAIN,
};

static void op_destroy(kvf_op *op)
{
    fence_free(op);
    for (uint32_t i = 0; i < op_step_count(op); i++) {
        step_free(op_step(op, i));
    }
    buffer_free(&op->steps);
    plan_free(&op->plan);
    free(op);
}

// A trouble with the store or the device is the operation's result, and no error of the call.
static kvf_status start(kvf_op *op, const kvf_transfer_params *params)
{
    kvf_status result = KVF_OK;
    if (op->plan.runs.size > 0 && !(params->flags & KVF_TRANSFER_UNORDERED)) {
        result = fence_make(op, params->stream);
        TRY(result == KVF_INVALID ? result : KVF_OK);
    }
    kvf_client *client = op->client;
    kvf_status status = KVF_OK;
    pthread_mutex_lock(&client->lock);
    if (op->plan.runs.size > 0 && result == KVF_OK && (result = link_status(client)) == KVF_OK) {
        status = steps_cut(op, client->mapping.size_bytes);
    }
    bool has_steps = status == KVF_OK && op_step_count(op) > 0;
    if (has_steps) {
        op->generation = mapping_generation(&client->mapping);
        kvf_memory memory = op->mover->cuda ? KVF_MEMORY_CUDA : KVF_MEMORY_HOST;
        op->compresses = op->plan.direction == KV_PACK && op->plan.space->is_bfloat16 &&
                         (client->mapping.compresses >> memory & 1);
        ops_add(client, op);
    } else {
        op->status = result;
        snprintf(op->why, sizeof op->why, "%s", kvf_last_error());
        op->is_released = true;
    }
    pthread_mutex_unlock(&client->lock);
    if (has_steps) {
        op_derive_keys(op, params->prompt);
    }
    return status;
}

static kvf_status submit(enum kv_direction direction, kvf_pages *pages,
                         const kvf_transfer_params *params, kvf_op **submitted)
{
    kvf_transfer_params own;
    TRY(PARAMS_READ(&own, params));
    if (!pages || !own.prompt) {
        return FAIL(KVF_INVALID, "a transfer needs pages and a prompt");
    }
    TRY(params_check_flags(own.flags, KNOWN_FLAGS));
    kvf_op *op = calloc(1, sizeof *op);
    if (!op) {
        return FAIL_NO_MEMORY();
    }
    op->client = pages->client;
    op->mover = pages->mover;
    op->flags = own.flags;
    op->deadline_ns = deadline_after_ms(own.timeout_ms ? own.timeout_ms : DEFAULT_TIMEOUT_MS);
    op->status = KVF_PENDING;
    kvf_status status = plan_make(&op->plan, direction, pages, &own);
    status = status == KVF_OK ? start(op, &own) : status;
    if (status != KVF_OK) {
        op_destroy(op);
        return status;
    }
    *submitted = op;
    return KVF_OK;
}

kvf_status kvf_store(kvf_pages *pages, const kvf_transfer_params *params, kvf_op **op)
{
    return submit(KV_PACK, pages, params, op);
}

kvf_status kvf_load(kvf_pages *pages, const kvf_transfer_params *params, kvf_op **op)
{
    return submit(KV_UNPACK, pages, params, op);
}

static kvf_status explain(const kvf_op *op, kvf_status status)
{
    if (status != KVF_OK && status != KVF_PENDING) {
        set_last_error("the %s ended as '%s'%s%s", op->plan.direction == KV_PACK ? "store" : "load",
                       kvf_status_name(status), op->why[0] ? ": " : "", op->why);
    }
    return status;
}

kvf_status kvf_op_poll(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    kvf_status status = explain(op, op->status);
    pthread_mutex_unlock(&op->client->lock);
    return status;
}

kvf_status kvf_op_wait(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    while (op->status == KVF_PENDING) {
        pthread_cond_wait(&op->client->changed, &op->client->lock);
    }
    kvf_status status = explain(op, op->status);
    pthread_mutex_unlock(&op->client->lock);
    return status;
}

static uint32_t done_token(const kvf_op *op)
{
    const struct plan *plan = &op->plan;
    const uint16_t *groups_with = plan->space->groups_with;
    bool is_all_full = (groups_with[KVF_ATTENTION_SLIDING] | groups_with[KVF_ATTENTION_STATE]) == 0;
    if (op->status == KVF_OK) {
        return plan->end_token;
    }
    if (op_step_count(op) == 0 || op->has_bands || (plan->direction == KV_UNPACK && !is_all_full)) {
        return plan->first_token;
    }
    bool stopped_at_failure = op->failure != KVF_OK && op->done_count == op->wanted_count;
    uint32_t chunk =
        stopped_at_failure ? op->failed_chunk : op_step(op, op->done_count)->runs[0].chunk;
    return MAX(plan->first_token, chunk * plan->space->shape.chunk_tokens);
}

uint32_t kvf_op_done_token(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    uint32_t token = done_token(op);
    pthread_mutex_unlock(&op->client->lock);
    return token;
}

static uint32_t done_layer(const kvf_op *op)
{
    if (op->status == KVF_OK) {
        return op->plan.space->layer_count;
    }
    if (op_step_count(op) == 0) {
        return op->plan.first_layer;
    }
    return op_step(op, op->done_count)->runs->band;
}

uint32_t kvf_op_done_layer(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    uint32_t layer = done_layer(op);
    pthread_mutex_unlock(&op->client->lock);
    return layer;
}

kvf_status kvf_op_wait_layer(kvf_op *op, uint32_t layer, uint32_t timeout_ms)
{
    if (layer >= op->plan.space->layer_count) {
        return FAIL(KVF_INVALID, "layer %u is not among the namespace's %u", layer,
                    op->plan.space->layer_count);
    }
    uint64_t deadline_ns = timeout_ms ? deadline_after_ms(timeout_ms) : NO_DEADLINE;
    pthread_mutex_lock(&op->client->lock);
    while (op->status == KVF_PENDING && done_layer(op) <= layer &&
           condition_wait_until(&op->client->changed, &op->client->lock, deadline_ns)) {
    }
    kvf_status status = done_layer(op) > layer ? KVF_OK : explain(op, op->status);
    pthread_mutex_unlock(&op->client->lock);
    return status;
}

void kvf_op_cancel(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    if (op->status == KVF_PENDING) {
        op_end(op, KVF_CANCELLED);
        ops_ask(op->client);
        link_send(op->client);
    }
    pthread_mutex_unlock(&op->client->lock);
}

bool kvf_op_released(kvf_op *op)
{
    pthread_mutex_lock(&op->client->lock);
    bool is_released = op->is_released;
    pthread_mutex_unlock(&op->client->lock);
    return is_released;
}

void kvf_op_free(kvf_op *op)
{
    if (!op) {
        return;
    }
    kvf_op_cancel(op);
    pthread_mutex_lock(&op->client->lock);
    while (!op->is_released) {
        pthread_cond_wait(&op->client->changed, &op->client->lock);
    }
    pthread_mutex_unlock(&op->client->lock);
    op_destroy(op);
}
