// Carries purges to the other nodes.
//
// The cluster's rules go ahead of the first fetch on every link. So a node that missed a purge
// carries it out when it is next reached, and before it can hand over what was purged.
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/peers/state.h"

enum {
    RULES_IN_A_FRAME = 1 << 16
};

struct purge {
    struct session barrier; // first; our own drives answer here
    LIST_ENTRY(purge) link;
    struct cluster *cluster;
    struct session *client;
    uint64_t id;
    uint64_t deadline_ns;
    uint64_t chunk_count;
    uint32_t call_count;
    struct buffer missed; // text
};

// Whatever changes a rule gives it the highest generation, so the older ones need not go again.
void purges_share(struct store *store, struct peer *peer)
{
    if (peer->rules_sent == store->purges.generation) {
        return;
    }
    const struct purge_rule *rules = store->purges.sorted.data;
    size_t count = BUFFER_COUNT(store->purges.sorted, struct purge_rule);
    for (size_t first = 0; first < count; first += RULES_IN_A_FRAME) {
        size_t start = wire_begin(&peer->output, MESSAGE_PURGE, 0, KVF_OK);
        for (size_t i = first; i < MIN(first + RULES_IN_A_FRAME, count); i++) {
            if (rules[i].shared_generation != 0 && rules[i].generation > peer->rules_sent) {
                BUFFER_PUSH(&peer->output, rules[i]);
            }
        }
        wire_end(&peer->output, start);
    }
    peer->rules_sent = store->purges.generation;
}

uint64_t purges_pass_on(struct store *store, struct peer *peer, uint64_t now_ns)
{
    if (peer->rules_sent != store->purges.generation && now_ns < store->cluster->rules_due_ns) {
        return store->cluster->rules_due_ns;
    }
    purges_share(store, peer);
    return NO_DEADLINE;
}

// A peer that heard of a purge from us first would report no chunks to the node that began it.
static void hold_rules_back(struct cluster *cluster)
{
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= cluster->rules_due_ns) {
        cluster->rules_due_ns = now_ns + patience_ns(cluster);
    }
}

bool purges_take(struct store *store, struct guest *guest, struct message *message)
{
    bool is_asked = message->frame.id != 0;
    // It must void our stores in flight too, though the peer's clock may be behind ours.
    uint64_t generation = purge_next_generation(&store->purges);
    struct buffer fresh = {0};
    for (const struct purge_rule *rule; (rule = MESSAGE_TAKE(message, struct purge_rule, 1));) {
        if (rule->shared_generation > INT64_MAX) { // it would leave no room for later ones
            buffer_free(&fresh);
            return false;
        }
        const struct purge_rule *known = purge_rules_find(&store->purges, &rule->target);
        if (is_asked || !known || rule->shared_generation > known->shared_generation) {
            struct purge_rule own = *rule;
            own.generation = MAX(generation, rule->shared_generation);
            BUFFER_PUSH(&fresh, own);
        }
    }
    uint64_t count = 0;
    size_t rule_count = BUFFER_COUNT(fresh, struct purge_rule);
    bool is_applied = !fresh.failed && purge_apply(store, fresh.data, rule_count, &count) == KVF_OK;
    buffer_free(&fresh);
    if (is_applied && is_asked) {
        hold_rules_back(store->cluster);
        barrier_start(store, &guest->session, message->frame, count);
    }
    return is_applied && message->rest_bytes == 0;
}

static void note_missed(struct purge *purge, const struct peer *peer)
{
    buffer_printf(&purge->missed, "%s%s", purge->missed.size > 0 ? ", " : "", peer->address);
}

static void on_purged(struct store *store, const struct call *call, struct message *reply)
{
    (void)store;
    struct purge *purge = call->owner;
    const uint64_t *count =
        reply && reply->frame.status == KVF_OK ? MESSAGE_TAKE(reply, uint64_t, 1) : NULL;
    purge->call_count--;
    if (count) {
        purge->chunk_count += *count;
    } else {
        note_missed(purge, call->peer);
    }
}

static void on_durable(struct session *barrier)
{
    ((struct purge *)barrier)->cluster->has_work = true;
}

void cluster_purge(struct store *store, struct session *session, uint64_t id,
                   const struct purge_rule *rule, uint64_t count)
{
    struct cluster *cluster = store->cluster;
    struct purge *purge = calloc(1, sizeof *purge);
    if (!purge) {
        session_refuse(session, MESSAGE_PURGE, id, FAIL_NO_MEMORY());
        return;
    }
    *purge = (struct purge){
        .barrier = {.kind = SESSION_OWN, .on_output = on_durable},
        .cluster = cluster,
        .client = session,
        .id = id,
        .deadline_ns = clock_now_ns() + patience_ns(cluster),
        .chunk_count = count,
    };
    LIST_INSERT_HEAD(&cluster->purges, purge, link);
    barrier_start(store, &purge->barrier, (struct frame){.type = MESSAGE_PURGE}, 0);
    struct buffer body = {.data = (void *)rule, .size = sizeof *rule};
    struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        if (peer->is_up && peer_call(store, peer, MESSAGE_PURGE, &body,
                                     (struct call){.on_reply = on_purged, .owner = purge})) {
            purge->call_count++;
        } else if (!peer->is_alias) {
            note_missed(purge, peer);
        }
    }
}

static void purge_free(struct store *store, struct purge *purge)
{
    LIST_REMOVE(purge, link);
    peers_give_up(store->cluster, purge, false);
    store_end_session(store, &purge->barrier);
    buffer_free(&purge->missed);
    free(purge);
}

static void answer(struct store *store, struct purge *purge, const struct message *own)
{
    const struct peer *peer;
    const struct call *call;
    LIST_FOREACH(peer, &store->cluster->peers, link) {
        TAILQ_FOREACH(call, &peer->calls, link) {
            if (call->on_reply && call->owner == purge) {
                note_missed(purge, peer);
            }
        }
    }
    struct buffer *output = &purge->client->output;
    size_t start = wire_begin(output, MESSAGE_PURGE, purge->id, own->frame.status);
    if (own->frame.status == KVF_OK) {
        BUFFER_PUSH(output, purge->chunk_count);
        buffer_append(output, purge->missed.data, purge->missed.size);
    } else {
        buffer_append(output, own->rest, own->rest_bytes);
    }
    wire_end(output, start);
    output->failed |= purge->missed.failed;
    purge->client->on_output(purge->client);
    purge_free(store, purge);
}

void purges_finish(struct store *store, uint64_t now_ns)
{
    for (struct purge *purge = LIST_FIRST(&store->cluster->purges), *next; purge; purge = next) {
        next = LIST_NEXT(purge, link);
        size_t position = 0;
        struct message own;
        if ((purge->call_count == 0 || now_ns >= purge->deadline_ns) &&
            wire_next(&purge->barrier.output, &position, &own) == KVF_OK) {
            answer(store, purge, &own);
        }
    }
}

uint64_t purges_deadline(const struct cluster *cluster)
{
    uint64_t deadline_ns = NO_DEADLINE;
    const struct purge *purge;
    LIST_FOREACH(purge, &cluster->purges, link) {
        deadline_ns =
            purge->barrier.output.size > 0 ? MIN(deadline_ns, purge->deadline_ns) : deadline_ns;
    }
    return deadline_ns;
}

void purges_forget(struct store *store, const struct session *session)
{
    for (struct purge *purge = LIST_FIRST(&store->cluster->purges), *next; purge; purge = next) {
        next = LIST_NEXT(purge, link);
        if (purge->client == session) {
            purge_free(store, purge);
        }
    }
}
