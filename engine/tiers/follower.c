// A follower's side of joint transfers.
#include <stdlib.h>

#include "base/status.h"
#include "base/thread.h"
#include "engine/tiers/gate.h"
#include "engine/tiers/joint.h"

struct errand {
    LIST_ENTRY(errand) link;
    kvf_op *op; // NULL once the outcome is known
    struct outcome outcome;
};

struct follower {
    struct ranks *ranks;
    struct rank_pages own;
    struct buffer body;

    // The thread that runs the steps reads the errands. The other changes them, under the lock.
    pthread_mutex_t lock;
    pthread_cond_t has_begun;
    LIST_HEAD(, errand) errands;
    uint64_t last_id;    // orders come in the order of their ids
    uint64_t awaited_id; // its op is in use, and must not be freed
};

// A process is one rank, to its end.
static struct follower own_follower = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                       .has_begun = PTHREAD_COND_INITIALIZER};

static kvf_op *find_op(const struct follower *follower, uint64_t id)
{
    const struct errand *errand = LIST_FIRST(&follower->errands);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not follow LIST_REMOVE to the head
    while (errand && errand->outcome.id != id) {
        errand = LIST_NEXT(errand, link);
    }
    return errand ? errand->op : NULL;
}

static void receive(struct follower *follower, void *bytes, size_t size_bytes)
{
    if (!ranks_receive(follower->ranks, CHANNEL_TRANSFERS, 0, bytes, size_bytes)) {
        ranks_leave(follower->ranks, KVF_OK);
    }
}

static kvf_status start_op(struct follower *follower, const struct order *order, kvf_op **op)
{
    const uint32_t *tokens = follower->body.data;
    struct block_tables tables = {(const int32_t *)tokens + order->token_count, order->block_count,
                                  order->block_count};
    const char *salt = (const char *)(tables.blocks + follower->own.table_count * tables.stride);
    kvf_prompt *prompt = NULL;
    kvf_status status =
        rank_pages_extend(&follower->own, &prompt, salt, tokens, order->token_count);
    if (status == KVF_OK) {
        status = rank_pages_move(&follower->own, order->move, prompt, tables, op);
    }
    kvf_prompt_free(prompt);
    return status;
}

static void start_errand(struct follower *follower, const struct order *order)
{
    size_t entries = (size_t)follower->own.table_count * order->block_count;
    size_t size_bytes = (order->token_count + entries) * sizeof(uint32_t) + order->salt_bytes;
    buffer_clear(&follower->body);
    struct errand *errand = calloc(1, sizeof *errand);
    if (!errand || !buffer_extend(&follower->body, size_bytes)) {
        ranks_leave(follower->ranks, FAIL_NO_MEMORY());
    }
    receive(follower, follower->body.data, size_bytes);
    errand->outcome = (struct outcome){order->id, KVF_OK, order->move.end_token};
    if (order->move.is_load || follower->own.saves) {
        errand->outcome.status = start_op(follower, order, &errand->op);
        errand->outcome.done_token = order->move.first_token;
    }
    pthread_mutex_lock(&follower->lock);
    LIST_INSERT_HEAD(&follower->errands, errand, link);
    follower->last_id = order->id;
    pthread_cond_signal(&follower->has_begun);
    pthread_mutex_unlock(&follower->lock);
}

static void take_order(struct follower *follower)
{
    struct order order;
    receive(follower, &order, sizeof order);
    if (!order.cancels) {
        start_errand(follower, &order);
        return;
    }
    kvf_op *op = find_op(follower, order.id);
    if (op) {
        kvf_op_cancel(op);
    }
}

// An answer never blocks, since the leader may be waiting for us to take an order.
static void report(struct follower *follower)
{
    pthread_mutex_lock(&follower->lock);
    for (struct errand *errand = LIST_FIRST(&follower->errands), *next; errand; errand = next) {
        next = LIST_NEXT(errand, link);
        if (errand->op && errand->outcome.id != follower->awaited_id &&
            kvf_op_released(errand->op)) {
            errand->outcome.status = kvf_op_poll(errand->op);
            errand->outcome.done_token = kvf_op_done_token(errand->op);
            kvf_op_free(errand->op);
            errand->op = NULL;
        }
        if (!errand->op && ranks_try_to_answer(follower->ranks, CHANNEL_TRANSFERS, &errand->outcome,
                                               sizeof errand->outcome)) {
            LIST_REMOVE(errand, link);
            free(errand);
        }
    }
    pthread_mutex_unlock(&follower->lock);
}

static void *run_errands(void *argument)
{
    struct follower *follower = argument;
    while (true) {
        if (LIST_EMPTY(&follower->errands) ||
            ranks_await(follower->ranks, CHANNEL_TRANSFERS, 0, TRANSFER_POLL_NS)) {
            take_order(follower);
        }
        report(follower);
    }
    return NULL;
}

kvf_status follow_transfers(struct ranks *ranks, const struct tiers_params *params,
                            const struct model *model)
{
    own_follower.ranks = ranks;
    TRY(rank_pages_open(&own_follower.own, params, model));
    pthread_t thread;
    return thread_start(&thread, "kvf-transfers", run_errands, &own_follower);
}

// A load that has no op any more has ended, and the leader hears how.
static void await_layer(void *load_id, uint32_t layer)
{
    struct follower *follower = &own_follower;
    uint64_t id = *(const uint64_t *)load_id;
    pthread_mutex_lock(&follower->lock);
    while (follower->last_id < id) {
        pthread_cond_wait(&follower->has_begun, &follower->lock);
    }
    kvf_op *op = find_op(follower, id);
    follower->awaited_id = id;
    pthread_mutex_unlock(&follower->lock);
    if (op) {
        await_layer_of_op(op, layer);
    }
    pthread_mutex_lock(&follower->lock);
    follower->awaited_id = 0;
    pthread_mutex_unlock(&follower->lock);
}

struct layer_gate follower_gate(uint64_t *load_id)
{
    return (struct layer_gate){*load_id != 0 ? await_layer : NULL, load_id};
}

const struct rank_pages *follower_pages(void)
{
    return &own_follower.own;
}
