// The giving side. A lease holds its chunks from before they are stored until its taker has them.
//
// It has no deadline while its giver is at work or a claim is waiting. A claim may come before the
// give does, and then the lease has only its id.
#include <stdlib.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/status.h"
#include "kvstore/handoff/sides.h"
#include "kvstore/peers/messages.h"

struct question {
    LIST_ENTRY(question) link;
    struct session *session;
    uint64_t frame_id;
    struct claim_request request;
    uint64_t due_ns;
};

struct lease {
    LIST_ENTRY(lease) link;
    uint64_t id;
    struct manifest manifest;
    LIST_HEAD(, question) questions;
    uint64_t renewed_ns;
};

static struct lease *find_lease(const struct handoffs *handoffs, uint64_t id)
{
    struct lease *lease = LIST_FIRST(&handoffs->leases);
    while (lease && lease->id != id) {
        lease = LIST_NEXT(lease, link);
    }
    return lease;
}

static struct lease *find_given(const struct handoffs *handoffs, const struct session *session,
                                uint64_t frame_id)
{
    struct lease *lease = LIST_FIRST(&handoffs->leases);
    while (lease && (lease->manifest.client != session || lease->manifest.frame.id != frame_id)) {
        lease = LIST_NEXT(lease, link);
    }
    return lease;
}

static void remember_end(struct handoffs *handoffs, uint64_t id)
{
    handoffs->ended_ids[handoffs->ended_count++ % REMEMBERED_LEASES] = id;
}

// Adds a lease, unless one of that id has been and gone.
static kvf_status add_lease(struct handoffs *handoffs, uint64_t id, struct lease **lease)
{
    for (size_t i = 0; i < MIN(handoffs->ended_count, REMEMBERED_LEASES); i++) {
        if (handoffs->ended_ids[i] == id) {
            return FAIL(KVF_MISS, "the hand-off has ended");
        }
    }
    if (handoffs->is_closing || handoffs->lease_count >= MAX_HANDOFFS) {
        return FAIL(KVF_BUSY, "the store %s",
                    handoffs->is_closing ? "is stopping" : "has too many leases");
    }
    *lease = calloc(1, sizeof **lease);
    TRY(*lease ? KVF_OK : FAIL_NO_MEMORY());
    (*lease)->id = id;
    LIST_INSERT_HEAD(&handoffs->leases, *lease, link);
    handoffs->lease_count++;
    return KVF_OK;
}

static void drop_question(struct lease *lease, struct question *question)
{
    LIST_REMOVE(question, link);
    free(question);
    lease->renewed_ns = clock_now_ns();
}

static void free_lease(struct store *store, struct lease *lease)
{
    for (struct question *each = LIST_FIRST(&lease->questions), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        session_refuse(each->session, MESSAGE_CLAIM, each->frame_id,
                       FAIL(KVF_MISS, "the hand-off has ended"));
        drop_question(lease, each);
    }
    manifest_close(store, &lease->manifest, &store->handoffs.giving);
    LIST_REMOVE(lease, link);
    store->handoffs.lease_count--;
    free(lease);
}

static void end_lease(struct store *store, struct lease *lease, enum lease_end end)
{
    store->counters.ended_leases[end] += lease->manifest.keys != NULL;
    remember_end(&store->handoffs, lease->id);
    free_lease(store, lease);
}

// ---- The giver ----

static kvf_status start_giving(struct store *store, struct session *session,
                               const struct handoff_request *request, struct frame frame)
{
    struct handoffs *handoffs = &store->handoffs;
    struct lease *lease = find_lease(handoffs, request->id);
    if (lease && lease->manifest.keys) {
        return FAIL(KVF_BUSY, "another hand-off has this id");
    }
    if ((request->flags & KVF_HANDOFF_NO_WAIT) && !budget_has_room(&handoffs->giving, request)) {
        if (lease) {
            end_lease(store, lease, LEASE_ABANDONED);
        }
        return FAIL(KVF_BUSY, "leases fill --handoff-ram");
    }
    TRY(lease ? KVF_OK : add_lease(handoffs, request->id, &lease));
    if (!manifest_open(&lease->manifest, request, session, frame)) {
        end_lease(store, lease, LEASE_ABANDONED);
        return FAIL_NO_MEMORY();
    }
    manifest_queue(&lease->manifest, &handoffs->giving);
    manifest_tell(store, &lease->manifest, (struct handoff_news){0});
    return KVF_OK;
}

bool handle_give(struct store *store, struct session *session, struct message *message)
{
    const struct handoff_request *request = manifest_take_request(message);
    kvf_status status = request ? start_giving(store, session, request, message->frame) : KVF_OK;
    if (status != KVF_OK) {
        session_refuse(session, MESSAGE_HANDOFF_GIVE, message->frame.id, status);
    }
    return request != NULL;
}

static void lose_giver(struct store *store, struct lease *lease)
{
    lease->manifest.client = NULL;
    lease->renewed_ns = clock_now_ns();
    if (lease->manifest.share != SHARE_GRANTED) {
        end_lease(store, lease, LEASE_ABANDONED);
    }
}

bool handle_finish(struct store *store, struct session *session, struct message *message)
{
    struct lease *lease = find_given(&store->handoffs, session, message->frame.id);
    if (lease) {
        lose_giver(store, lease);
    }
    return true;
}

void leases_abandon(struct store *store, const struct session *session, uint64_t frame_id)
{
    struct lease *lease = find_given(&store->handoffs, session, frame_id);
    if (lease) {
        end_lease(store, lease, LEASE_ABANDONED);
    }
}

// ---- The taker ----

static kvf_status add_question(struct handoffs *handoffs, struct session *session,
                               const struct claim_request *request, uint64_t frame_id)
{
    struct lease *lease = find_lease(handoffs, request->id);
    if ((!lease || !lease->manifest.keys) && !request->is_early) {
        return FAIL(KVF_MISS, "the hand-off has ended, or never began");
    }
    TRY(lease ? KVF_OK : add_lease(handoffs, request->id, &lease));
    struct question *question = malloc(sizeof *question);
    TRY(question ? KVF_OK : FAIL_NO_MEMORY());
    *question = (struct question){
        .session = session,
        .frame_id = frame_id,
        .request = *request,
        .due_ns = deadline_after_ms(request->wait_ms),
    };
    LIST_INSERT_HEAD(&lease->questions, question, link);
    handoffs->has_work = true;
    return KVF_OK;
}

bool handle_claim(struct store *store, struct session *session, struct message *message)
{
    const struct claim_request *request = MESSAGE_TAKE(message, struct claim_request, 1);
    kvf_status status =
        request ? add_question(&store->handoffs, session, request, message->frame.id) : KVF_OK;
    if (status != KVF_OK) {
        session_refuse(session, MESSAGE_CLAIM, message->frame.id, status);
    }
    return request != NULL;
}

void lease_release(struct store *store, uint64_t id)
{
    struct lease *lease = find_lease(&store->handoffs, id);
    if (!lease) {
        remember_end(&store->handoffs, id);
        return;
    }
    if (lease->manifest.share == SHARE_WAITING) {
        manifest_refuse(&lease->manifest, FAIL(KVF_MISS, "the hand-off has ended"));
    }
    end_lease(store, lease, LEASE_RELEASED);
}

bool handle_unlease(struct store *store, struct message *message)
{
    const uint64_t *id = MESSAGE_TAKE(message, uint64_t, 1);
    if (id) {
        lease_release(store, *id);
    }
    return id != NULL;
}

// Once the giver has gone, what lies behind a gap is as ready as it will be.
static struct claim_reply survey(const struct store *store, struct manifest *manifest)
{
    if (manifest->share != SHARE_GRANTED) {
        return (struct claim_reply){.stage = CLAIM_NOT_YET};
    }
    manifest_advance(store, manifest);
    if (!manifest->client || manifest->ready_count == manifest->request.key_count) {
        return (struct claim_reply){CLAIM_FILLED, manifest->request.key_count,
                                    short_key(manifest->keys)};
    }
    return (struct claim_reply){CLAIM_FILLING, manifest->ready_count, short_key(manifest->keys)};
}

static void answer(struct store *store, const struct lease *lease, const struct question *question,
                   struct claim_reply reply)
{
    struct buffer body = {0};
    BUFFER_PUSH(&body, reply);
    for (uint32_t i = question->request.ready_count; i < reply.ready_count; i++) {
        manifest_list_runs(store, &lease->manifest, i, &body);
    }
    if (body.failed) {
        session_refuse(question->session, MESSAGE_CLAIM, question->frame_id, FAIL_NO_MEMORY());
    } else {
        session_reply(question->session, MESSAGE_CLAIM, question->frame_id, body.data, body.size);
    }
    buffer_free(&body);
}

// Returns when the next is due.
static uint64_t answer_questions(struct store *store, struct lease *lease, uint64_t now_ns)
{
    struct claim_reply reply = survey(store, &lease->manifest);
    uint64_t next_ns = NO_DEADLINE;
    for (struct question *each = LIST_FIRST(&lease->questions), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->request.stage == reply.stage && each->request.ready_count >= reply.ready_count &&
            now_ns < each->due_ns) {
            next_ns = MIN(next_ns, each->due_ns);
        } else {
            answer(store, lease, each, reply);
            drop_question(lease, each);
        }
    }
    return next_ns;
}

// ---- Time ----

// Returns false if the lease is gone.
static bool admit(struct store *store, struct lease *lease)
{
    if (!manifest_admit(&lease->manifest, &store->handoffs.giving)) {
        return true;
    }
    store->handoffs.has_work = true; // for the next in line
    kvf_status status = manifest_hold(store, &lease->manifest);
    if (status == KVF_OK) {
        manifest_tell(store, &lease->manifest, (struct handoff_news){.is_over = true});
    } else {
        manifest_refuse(&lease->manifest, status);
        end_lease(store, lease, LEASE_ABANDONED);
    }
    return status == KVF_OK;
}

static uint64_t advance_lease(struct store *store, struct lease *lease, uint64_t now_ns)
{
    uint64_t next_ns = answer_questions(store, lease, now_ns);
    if (!lease->manifest.keys && (LIST_EMPTY(&lease->questions) || store->handoffs.is_closing)) {
        free_lease(store, lease); // its id is not spent: an early claim may come again
        return NO_DEADLINE;
    }
    if (lease->manifest.client || !LIST_EMPTY(&lease->questions)) {
        return next_ns;
    }
    uint64_t expiry_ns = lease->renewed_ns + lease->manifest.request.timeout_ms * NS_PER_MS;
    if (now_ns < expiry_ns) {
        return expiry_ns;
    }
    end_lease(store, lease, LEASE_EXPIRED);
    return NO_DEADLINE;
}

uint64_t leases_advance(struct store *store, uint64_t now_ns)
{
    uint64_t next_ns = NO_DEADLINE;
    for (struct lease *lease = LIST_FIRST(&store->handoffs.leases), *next; lease; lease = next) {
        next = LIST_NEXT(lease, link);
        uint64_t lease_ns = admit(store, lease) ? advance_lease(store, lease, now_ns) : NO_DEADLINE;
        next_ns = MIN(next_ns, lease_ns);
    }
    return next_ns;
}

void leases_forget(struct store *store, const struct session *session)
{
    for (struct lease *lease = LIST_FIRST(&store->handoffs.leases), *next; lease; lease = next) {
        next = LIST_NEXT(lease, link);
        for (struct question *each = LIST_FIRST(&lease->questions), *after; each; each = after) {
            after = LIST_NEXT(each, link);
            if (each->session == session) {
                drop_question(lease, each);
            }
        }
        if (lease->manifest.client == session) {
            lose_giver(store, lease);
        }
    }
}

void leases_close(struct store *store)
{
    for (struct lease *lease = LIST_FIRST(&store->handoffs.leases), *next; lease; lease = next) {
        next = LIST_NEXT(lease, link);
        free_lease(store, lease);
    }
}
