// The leader's side of joint transfers.
#include "engine/tiers/joint.h"

#include <string.h>

#include "base/status.h"

// A follower keeps nothing between orders, which costs it a hash of the tokens each time.
static void send_order(struct joints *joints, struct joint *joint, struct move move,
                       const struct sequence *sequence, const char *salt)
{
    struct order order;
    memset(&order, 0, sizeof order); // its padding is sent too
    order.move = move;
    order.token_count = MAX(move.end_token, move.stored_tokens);
    order.block_count = sequence->block_count;
    order.salt_bytes = (uint32_t)strlen(salt) + 1;
    pthread_mutex_lock(&joints->lock);
    order.id = joint->outcome.id = ++joints->last_id;
    LIST_INSERT_HEAD(&joints->awaited, joint, link);
    ranks_send(joints->ranks, CHANNEL_TRANSFERS, &order, sizeof order);
    ranks_send(joints->ranks, CHANNEL_TRANSFERS, sequence->tokens,
               order.token_count * sizeof *sequence->tokens);
    for (uint32_t table = 0; table < joints->own->table_count; table++) {
        ranks_send(joints->ranks, CHANNEL_TRANSFERS, sequence_table(sequence, table),
                   order.block_count * sizeof *sequence->blocks);
    }
    ranks_send(joints->ranks, CHANNEL_TRANSFERS, salt, order.salt_bytes);
    pthread_mutex_unlock(&joints->lock);
}

kvf_status joint_start(struct joints *joints, struct joint *joint, struct move move,
                       const struct sequence *sequence, kvf_prompt *prompt, const char *salt)
{
    struct block_tables tables = {sequence->blocks, sequence->table_entries, sequence->block_count};
    TRY(rank_pages_move(joints->own, move, prompt, tables, &joint->op));
    joint->outcome.done_token = move.end_token;
    joint->awaited_count = ranks_count(joints->ranks) - 1;
    if (joint->awaited_count > 0) {
        send_order(joints, joint, move, sequence, salt);
    }
    return KVF_OK;
}

void joint_cancel(struct joints *joints, struct joint *joint)
{
    if (!joint->is_cancelled) {
        joint->is_cancelled = true;
        kvf_op_cancel(joint->op);
        struct order order = {.id = joint->outcome.id, .cancels = true};
        pthread_mutex_lock(&joints->lock);
        ranks_send(joints->ranks, CHANNEL_TRANSFERS, &order, sizeof order);
        pthread_mutex_unlock(&joints->lock);
    }
}

// What a purge overtook must not be offered again, so that status outweighs any other.
static void merge(struct outcome *all, kvf_status status, uint32_t done_token)
{
    all->status = all->status == KVF_OK || status == KVF_PURGED ? status : all->status;
    all->done_token = MIN(all->done_token, done_token);
}

static void take_outcome(struct joints *joints, const struct outcome *outcome)
{
    struct joint *joint = LIST_FIRST(&joints->awaited);
    while (joint && joint->outcome.id != outcome->id) {
        joint = LIST_NEXT(joint, link);
    }
    ASSERT(joint != NULL);
    merge(&joint->outcome, outcome->status, outcome->done_token);
    if (--joint->awaited_count == 0) {
        LIST_REMOVE(joint, link);
    }
}

void joints_listen(struct joints *joints)
{
    pthread_mutex_lock(&joints->lock);
    bool have_died = ranks_check(joints->ranks) != KVF_OK;
    while (have_died && !LIST_EMPTY(&joints->awaited)) {
        struct joint *joint = LIST_FIRST(&joints->awaited);
        take_outcome(joints, &(struct outcome){joint->outcome.id, KVF_CANCELLED, 0});
    }
    struct outcome outcome;
    for (uint32_t rank = 1; rank < ranks_count(joints->ranks); rank++) {
        while (!LIST_EMPTY(&joints->awaited) &&
               ranks_await(joints->ranks, CHANNEL_TRANSFERS, rank, 0) &&
               ranks_receive(joints->ranks, CHANNEL_TRANSFERS, rank, &outcome, sizeof outcome)) {
            take_outcome(joints, &outcome);
        }
    }
    pthread_mutex_unlock(&joints->lock);
}

bool joint_finish(struct joint *joint)
{
    if (joint->awaited_count > 0 || !kvf_op_released(joint->op)) {
        return false;
    }
    merge(&joint->outcome, kvf_op_poll(joint->op), kvf_op_done_token(joint->op));
    return true;
}
