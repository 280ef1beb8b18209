// The taking side. It claims the lease over and over, pulls the runs that each answer names, and
// holds them for its client. What has arrived is read off our own index, whatever was promised.
//
// It asks for its share of the budget only once the lease exists, and reports no chunk before it
// has that. So neither it nor its engine keeps anything from a hand-off that is ahead at the giver.
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/status.h"
#include "kvstore/handoff/sides.h"
#include "kvstore/peers/cluster.h"

#define PULL_BYTES (32 * MIB)

enum {
    MAX_PULLS = 4,
    EARLY_PATIENCE = 10, // in timeouts: a prefill may be far back in its engine's queue
    LOCAL_WAIT_MS = 60 * 1000,
};

struct take {
    struct session claimer; // hears the lease's answers; first, so that it leads back to its take
    LIST_ENTRY(take) link;
    struct handoffs *handoffs;
    struct manifest manifest;
    char node[KVF_NODE_BYTES];
    struct claim_reply heard;
    bool is_claiming; // an answer is due
    bool is_over;
    bool has_ended_lease;
    bool is_repeat; // of another's id, as each answer to one prompt has a take
    uint64_t due_ns;
    uint32_t timeout_count; // since the last progress

    // Why the lease could be claimed no more, if that is so.
    kvf_status loss;
    char why[160];

    struct buffer runs; // not pulled yet
    uint32_t pull_count;
    uint32_t peer_tokens;
};

static bool is_local(const struct take *take)
{
    return strcmp(take->node, take->handoffs->node) == 0;
}

static void note_loss(struct take *take, kvf_status status, const char *why)
{
    take->loss = status;
    snprintf(take->why, sizeof take->why, "%s", why ? why : "");
}

static void on_output(struct session *claimer)
{
    ((struct take *)claimer)->handoffs->has_work = true;
}

// ---- Claims ----

static void claim(struct store *store, struct take *take)
{
    struct claim_request request = {take->manifest.request.id, take->heard.stage,
                                    take->heard.ready_count, LOCAL_WAIT_MS,
                                    take->manifest.request.flags & KVF_HANDOFF_EARLY};
    kvf_status status = KVF_OK;
    if (is_local(take)) {
        struct message message = {{.type = MESSAGE_CLAIM}, (const void *)&request, sizeof request};
        handle_claim(store, &take->claimer, &message);
    } else {
        status = cluster_claim(store, take->node, request, &take->claimer);
    }
    take->is_claiming = status == KVF_OK;
    if (status != KVF_OK) {
        note_loss(take, status, kvf_last_error());
    }
}

static void hear(struct take *take)
{
    size_t position = 0;
    struct message answer = {.frame.status = KVF_NO_MEMORY};
    bool is_sound = !take->claimer.output.failed &&
                    wire_next(&take->claimer.output, &position, &answer) == KVF_OK;
    const struct claim_reply *reply = is_sound && answer.frame.status == KVF_OK
                                          ? MESSAGE_TAKE(&answer, struct claim_reply, 1)
                                          : NULL;
    if (reply) {
        take->heard = *reply;
        buffer_append(&take->runs, answer.rest,
                      is_local(take) ? 0 : round_down(answer.rest_bytes, sizeof(struct shard_run)));
    } else {
        note_loss(take, answer.frame.status == KVF_MISS ? KVF_MISS : KVF_UNAVAILABLE,
                  message_take_text(&answer));
    }
    buffer_clear(&take->claimer.output);
    take->is_claiming = false;
}

// Stops claiming and pulling. What is on its way still arrives.
static void stop(struct store *store, struct take *take, bool ends_lease)
{
    if (!take->is_over) {
        take->is_over = true;
        store->handoffs.has_work = true;
        manifest_leave_queue(&take->manifest, &store->handoffs.taking);
        leases_forget(store, &take->claimer);
        cluster_forget_claimer(store, &take->claimer);
    }
    if (!ends_lease || take->has_ended_lease) {
        return;
    }
    take->has_ended_lease = true;
    if (is_local(take)) {
        lease_release(store, take->manifest.request.id);
    } else {
        cluster_unlease(store, take->node, take->manifest.request.id);
    }
}

static void free_take(struct store *store, struct take *take)
{
    manifest_close(store, &take->manifest, &store->handoffs.taking);
    buffer_free(&take->claimer.output);
    buffer_free(&take->runs);
    LIST_REMOVE(take, link);
    store->handoffs.take_count--;
    free(take);
}

// ---- Pulls ----

static void on_pulled(struct store *store, struct session *claimer, uint32_t token_count)
{
    struct take *take = (struct take *)claimer;
    take->pull_count--;
    take->peer_tokens += token_count;
    store->counters.handoff_tokens += take->is_repeat ? 0 : token_count;
    store->handoffs.has_work = true;
}

static size_t runs_in_a_pull(const struct handoff_request *request)
{
    uint64_t run_bytes = request->size_bytes / request->key_count / request->group_count;
    return MIN(MAX(PULL_BYTES / MAX(run_bytes, 1), 1), MAX_RUNS);
}

static void start_pulls(struct store *store, struct take *take)
{
    while (take->runs.size > 0 && take->pull_count < MAX_PULLS) {
        size_t count = MIN(BUFFER_COUNT(take->runs, struct shard_run),
                           runs_in_a_pull(&take->manifest.request));
        take->pull_count++;
        kvf_status status = cluster_pull(store, take->node, take->runs.data, (uint32_t)count,
                                         &take->claimer, on_pulled);
        take->pull_count -= status != KVF_OK;
        if (status == KVF_PENDING) {
            return;
        }
        buffer_drop_front(&take->runs, count * sizeof(struct shard_run));
    }
}

// ---- From start to end ----

// Of progress, with which its time starts anew.
static void tell(const struct store *store, struct take *take)
{
    take->due_ns = deadline_after_ms(take->manifest.request.timeout_ms);
    take->timeout_count = 0;
    manifest_tell(store, &take->manifest,
                  (struct handoff_news){.is_over = take->is_over,
                                        .ready_count = take->manifest.ready_count,
                                        .peer_tokens = take->peer_tokens});
}

// A take that has failed keeps its hold too, since a part of a prompt is of use.
static void fail(struct store *store, struct take *take, kvf_status status, const char *why)
{
    stop(store, take, true);
    manifest_refuse(&take->manifest, FAIL(status, "%s", why));
}

// Returns whether it has a share.
static bool seek_share(struct store *store, struct take *take)
{
    struct manifest *manifest = &take->manifest;
    if (manifest->share == SHARE_NONE && take->heard.stage != CLAIM_NOT_YET) {
        manifest_queue(manifest, &store->handoffs.taking);
    }
    if (manifest_admit(manifest, &store->handoffs.taking)) {
        store->handoffs.has_work = true; // for the next in line
        kvf_status status = manifest_hold(store, manifest);
        if (status != KVF_OK) {
            fail(store, take, status, kvf_last_error());
            return false;
        }
        tell(store, take);
    }
    return manifest->share == SHARE_GRANTED;
}

// Holding it would leave no room for anything else. So it waits for the prefill and leaves the
// lease be, and its engine loads from the peer as it would without a hand-off.
static void advance_oversized(struct store *store, struct take *take)
{
    buffer_clear(&take->runs);
    if (take->heard.stage == CLAIM_FILLED || take->loss != KVF_OK) {
        stop(store, take, false);
        manifest_refuse(
            &take->manifest,
            FAIL(KVF_NO_MEMORY, "the prompt is too large to hold in the store's --ram"));
    }
}

static void advance_take(struct store *store, struct take *take)
{
    struct manifest *manifest = &take->manifest;
    if (take->claimer.output.size > 0 || take->claimer.output.failed) {
        hear(take);
    }
    if (take->heard.stage != CLAIM_NOT_YET && take->heard.first_key != short_key(manifest->keys)) {
        fail(store, take, KVF_MISS,
             "the two engines differ in their model, KV dtype, chunk size, salt or first tokens");
        return;
    }
    if (!take->is_claiming && take->loss == KVF_OK) {
        claim(store, take);
    }
    if (manifest->request.size_bytes > store->pool.size_bytes / 4 * 3) {
        advance_oversized(store, take);
        return;
    }
    if (!seek_share(store, take)) {
        if (manifest->share == SHARE_NONE && take->loss != KVF_OK) {
            fail(store, take, take->loss, take->why);
        }
        return;
    }
    start_pulls(store, take);
    uint32_t told_count = manifest->ready_count;
    manifest_advance(store, manifest);
    bool is_idle = take->pull_count == 0 && take->runs.size == 0;
    if (manifest->ready_count == manifest->request.key_count) {
        stop(store, take, true);
    }
    if (manifest->ready_count > told_count) {
        tell(store, take);
    }
    if (!take->is_over && is_idle && take->loss != KVF_OK) {
        fail(store, take, take->loss, take->why);
    } else if (!take->is_over && is_idle && take->heard.stage == CLAIM_FILLED) {
        fail(store, take, KVF_MISS, "some of its chunks did not come");
    }
}

static void run_out_of_time(struct store *store, struct take *take)
{
    const struct manifest *manifest = &take->manifest;
    uint32_t timeout_count = take->timeout_count + 1;
    if (manifest->share == SHARE_WAITING) {
        fail(store, take, KVF_TIMEOUT, "hand-offs that are not loaded yet fill --handoff-ram");
    } else if ((manifest->request.flags & KVF_HANDOFF_EARLY) &&
               take->heard.stage == CLAIM_FILLING && timeout_count < EARLY_PATIENCE) {
        tell(store, take);
        take->timeout_count = timeout_count;
    } else {
        fail(store, take, KVF_TIMEOUT, "no chunk has come for too long");
    }
}

uint64_t takes_advance(struct store *store, uint64_t now_ns)
{
    uint64_t next_ns = NO_DEADLINE;
    struct take *take;
    LIST_FOREACH(take, &store->handoffs.takes, link) {
        if (!take->is_over) {
            advance_take(store, take);
        }
        if (!take->is_over && now_ns >= take->due_ns) {
            run_out_of_time(store, take);
        }
        next_ns = take->is_over ? next_ns : MIN(next_ns, take->due_ns);
    }
    return next_ns;
}

static kvf_status start_taking(struct store *store, struct session *session,
                               const struct handoff_request *request, const char *node,
                               struct frame frame)
{
    struct handoffs *handoffs = &store->handoffs;
    if (handoffs->take_count >= MAX_HANDOFFS) {
        return FAIL(KVF_BUSY, "the store is taking too many hand-offs");
    }
    struct take *take = calloc(1, sizeof *take);
    if (!take || !manifest_open(&take->manifest, request, session, frame)) {
        free(take);
        return FAIL_NO_MEMORY();
    }
    take->claimer = (struct session){.kind = SESSION_OWN, .on_output = on_output};
    take->handoffs = handoffs;
    snprintf(take->node, sizeof take->node, "%s", node);
    const struct take *other;
    LIST_FOREACH(other, &handoffs->takes, link) {
        take->is_repeat |= other->manifest.request.id == request->id;
    }
    LIST_INSERT_HEAD(&handoffs->takes, take, link);
    handoffs->take_count++;

    manifest_advance(store, &take->manifest);
    if (take->manifest.ready_count == request->key_count &&
        manifest_hold(store, &take->manifest) == KVF_OK) {
        stop(store, take, true);
    } else {
        take->manifest.ready_count = 0;
    }
    tell(store, take);
    return KVF_OK;
}

bool handle_take(struct store *store, struct session *session, struct message *message)
{
    const struct handoff_request *request = manifest_take_request(message);
    const char *node = request ? message_take_text(message) : NULL;
    if (!node || strlen(node) >= KVF_NODE_BYTES) {
        return false;
    }
    kvf_status status = start_taking(store, session, request, node, message->frame);
    if (status != KVF_OK) {
        session_refuse(session, MESSAGE_HANDOFF_TAKE, message->frame.id, status);
    }
    return true;
}

void takes_abandon(struct store *store, const struct session *session, uint64_t frame_id)
{
    struct take *take = LIST_FIRST(&store->handoffs.takes);
    while (take && (take->manifest.client != session || take->manifest.frame.id != frame_id)) {
        take = LIST_NEXT(take, link);
    }
    if (take) {
        stop(store, take, true);
        free_take(store, take);
    }
}

// The leases stay, for the engine that is given the requests in place of this one.
void takes_forget(struct store *store, const struct session *session)
{
    for (struct take *take = LIST_FIRST(&store->handoffs.takes), *next; take; take = next) {
        next = LIST_NEXT(take, link);
        if (take->manifest.client == session) {
            stop(store, take, false);
            free_take(store, take);
        }
    }
}
