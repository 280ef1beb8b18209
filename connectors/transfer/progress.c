// Moves operations and their steps from state to state.
#include <stdio.h>

#include "base/clock.h"
#include "base/thread.h"
#include "connectors/transfer/mover.h"
#include "connectors/transfer/op.h"

#define WINDOW_MOVED_BYTES (512 * MIB)
#define COMPLAINT_INTERVAL_NS (60 * NS_PER_SECOND)

enum {
    WINDOW_POOL_DIVISOR = 4,
    WINDOW_STEPS = 128,
    MAX_STEPS = 1024, // with the one that each operation may have beyond the window
    KEYED_GROWTH = 8, // so many steps are hashed in less time than one takes to move
};

static struct window *window_of(const kvf_op *op)
{
    return &op->client->windows[op->plan.direction];
}

// Its ticket is gone from the store, or will be when the output is sent.
static void retire(struct step *step)
{
    struct window *window = window_of(step->op);
    window->step_count--;
    window->moved_bytes -= step->moved_bytes;
    window->pinned_bytes -= step->pinned_bytes;
    step->op->active_count--;
    step->state = STEP_DONE;
    step_free(step);
}

static void release_ticket(struct step *step)
{
    if (step->state >= STEP_ASKED) {
        wire_put(&step->op->client->output, MESSAGE_RELEASE, step->id, step->corrupt.data,
                 step->corrupt.size);
    }
    retire(step);
}

// A step that movers are at work on stays theirs, and they retire it.
static void abandon(struct step *step)
{
    if (step->state == STEP_ASKED || step->state == STEP_PUBLISHING) {
        TAILQ_REMOVE(&step->op->client->awaited, step, link);
        release_ticket(step);
    } else if (step->state == STEP_SIZED || step->state == STEP_SEALED) {
        release_ticket(step);
    } else if (step->state == STEP_MEASURING || step->state == STEP_MOVING) {
        step->status = KVF_CANCELLED;
        mover_dequeue(step);
        if (step->batches_in_flight == 0) {
            release_ticket(step);
        }
    }
}

static void abandon_from(kvf_op *op, uint32_t first)
{
    for (uint32_t i = first; i < op->asked_count; i++) {
        abandon(op_step(op, i));
    }
}

static void release_if_idle(kvf_op *op)
{
    if (op->status != KVF_PENDING && op->active_count == 0 && !op->is_released) {
        op->is_released = true;
        TAILQ_REMOVE(&op->client->ops, op, link);
        pthread_cond_broadcast(&op->client->changed);
    }
}

static void stop_asking(kvf_op *op)
{
    if (op->is_asking) {
        op->is_asking = false;
        TAILQ_REMOVE(&window_of(op)->asking, op, asking_link);
    }
}

void op_end(kvf_op *op, kvf_status status)
{
    ASSERT(op->status == KVF_PENDING);
    op->status = status;
    if (status != op->failure) {
        op->why[0] = '\0';
    }
    stop_asking(op);
    fence_forget(op);
    abandon_from(op, op->done_count);
    pthread_cond_broadcast(&op->client->changed);
    release_if_idle(op);
}

// Misses and purges are a cache's daily life, and the store itself logs damage.
static void complain(kvf_op *op)
{
    kvf_client *client = op->client;
    bool is_usual =
        op->failure == KVF_MISS || op->failure == KVF_PURGED || op->failure == KVF_CORRUPT;
    if (!is_usual && clock_now_ns() >= client->next_complaint_ns) {
        client->next_complaint_ns = clock_now_ns() + COMPLAINT_INTERVAL_NS;
        snprintf(client->complaint.text, sizeof client->complaint.text, "a %s failed: %s",
                 op->plan.direction == KV_PACK ? "store" : "load", op->why);
        wakeup_send(client->wakeup_fd);
    }
}

// The steps before a failure go on, since a prefix is of use. Those behind it do not.
static void conclude(struct step *step, kvf_status status, uint32_t failed_chunk, const char *why)
{
    kvf_op *op = step->op;
    uint32_t index = (uint32_t)(step - op_step(op, 0));
    if (op->status == KVF_PENDING && status != KVF_OK && index < op->wanted_count) {
        op->wanted_count = index;
        op->failure = status;
        op->failed_chunk = failed_chunk;
        snprintf(op->why, sizeof op->why, "%s", why ? why : "");
        complain(op);
        abandon_from(op, index + 1);
    }
    while (op->status == KVF_PENDING && op->done_count < op->wanted_count &&
           op_step(op, op->done_count)->state == STEP_DONE) {
        const struct step *done = op_step(op, op->done_count++);
        if (op->done_count < op->wanted_count && done[1].runs->band != done->runs->band) {
            pthread_cond_broadcast(&op->client->changed);
        }
    }
    if (op->status == KVF_PENDING && op->done_count == op->wanted_count) {
        op_end(op, op->failure);
    }
    release_if_idle(op);
}

static void publish(struct step *step)
{
    const struct plan *plan = &step->op->plan;
    bool supersedes = plan->superseding_chunk >= step->runs[0].chunk &&
                      plan->superseding_chunk <= step->runs[step->run_count - 1].chunk;
    kvf_digest superseded = supersedes ? plan->superseded : (kvf_digest){0};
    kvf_client *client = step->op->client;
    wire_put(&client->output, MESSAGE_PUBLISH, step->id, &superseded, sizeof superseded);
    step->state = STEP_PUBLISHING;
    TAILQ_INSERT_TAIL(&client->awaited, step, link);
}

// Parents go first, since the disk tier writes chunks in the order of their publication.
static void publish_sealed(const kvf_op *op)
{
    for (uint32_t i = op->done_count; i < op->asked_count; i++) {
        struct step *step = op_step(op, i);
        if (step->state == STEP_SEALED) {
            publish(step);
        } else if (step->state < STEP_SEALED && op->plan.has_full_layers) {
            return;
        }
    }
}

// In order, since a reserve names the one before it.
static void ask_for_sized(const kvf_op *op)
{
    kvf_client *client = op->client;
    for (uint32_t i = op->done_count; i < op->asked_count; i++) {
        struct step *step = op_step(op, i);
        if (step->state == STEP_MEASURING) {
            return;
        }
        if (step->state == STEP_SIZED) {
            step->id = ++client->last_id;
            step->state = STEP_ASKED;
            TAILQ_INSERT_TAIL(&client->awaited, step, link);
            step_write_request(step, &client->output);
        }
    }
}

static uint32_t first_corrupt_chunk(const struct step *step)
{
    const struct piece *pieces = step->pieces.data;
    const uint64_t *corrupt = step->corrupt.data;
    uint32_t chunk = UINT32_MAX;
    for (size_t i = 0; i < BUFFER_COUNT(step->corrupt, uint64_t); i++) {
        chunk = MIN(chunk, pieces[corrupt[i]].run.chunk);
    }
    return chunk;
}

void step_moved(struct step *step, const char *why)
{
    kvf_status status = step->corrupt.failed ? KVF_NO_MEMORY : step->status;
    uint32_t failed_chunk = step->runs[0].chunk;
    if (status == KVF_OK && step->state == STEP_MEASURING) {
        step->state = STEP_SIZED;
        ask_for_sized(step->op);
        return;
    }
    if (status == KVF_OK && step->op->plan.direction == KV_PACK) {
        step->state = STEP_SEALED;
        publish_sealed(step->op);
        return;
    }
    if (status == KVF_OK && step->corrupt.size > 0) {
        status = KVF_CORRUPT;
        failed_chunk = first_corrupt_chunk(step);
        why = "a chunk failed its checksum";
    }
    release_ticket(step);
    conclude(step, status, failed_chunk, why);
}

void ops_take_reply(kvf_client *client, struct message *reply)
{
    struct step *step = TAILQ_FIRST(&client->awaited);
    while (step && step->id != reply->frame.id) {
        step = TAILQ_NEXT(step, link);
    }
    if (!step) {
        return; // abandoned
    }
    TAILQ_REMOVE(&client->awaited, step, link);
    if (reply->frame.status != KVF_OK || step->state == STEP_PUBLISHING) {
        retire(step);
        conclude(step, reply->frame.status, step->runs[0].chunk, message_take_text(reply));
        return;
    }
    step->state = STEP_MOVING;
    step->status = step_read_grant(step, reply, &client->mapping);
    if (step->status == KVF_OK && step->pieces.size > 0) {
        mover_enqueue(step);
    } else {
        step_moved(step, kvf_last_error());
    }
}

// Every operation may have one step, so that a long read from disk holds no hit in RAM up.
static bool may_ask(const kvf_op *op, const struct step *step)
{
    const struct window *window = window_of(op);
    uint64_t most_pinned_bytes = op->client->mapping.size_bytes / WINDOW_POOL_DIVISOR;
    return op->active_count == 0
               ? window->step_count < MAX_STEPS
               : window->step_count < WINDOW_STEPS &&
                     window->moved_bytes + step->moved_bytes <= WINDOW_MOVED_BYTES &&
                     window->pinned_bytes + step->pinned_bytes <= most_pinned_bytes;
}

static void begin(struct step *step)
{
    kvf_op *op = step->op;
    struct window *window = window_of(op);
    window->step_count++;
    window->moved_bytes += step->moved_bytes;
    window->pinned_bytes += step->pinned_bytes;
    op->active_count++;
    step->begun_ns = clock_now_ns();
    step->state = STEP_MEASURING;
    step->status = op->plan.direction == KV_PACK ? step_list_shards(step) : KVF_OK;
    if (step->status == KVF_OK && op->compresses) {
        mover_enqueue(step);
    } else {
        step_moved(step, kvf_last_error());
    }
}

static void ask_for_steps(kvf_op *op)
{
    while (op->asked_count < MIN(op->wanted_count, op->keyed_count) &&
           may_ask(op, op_step(op, op->asked_count))) {
        begin(op_step(op, op->asked_count++));
    }
    if (op->asked_count >= op->wanted_count) {
        stop_asking(op);
    }
}

void ops_ask(kvf_client *client)
{
    for (struct window *window = client->windows; window < client->windows + KV_DIRECTIONS;
         window++) {
        for (kvf_op *op = TAILQ_FIRST(&window->asking), *next; op && window->step_count < MAX_STEPS;
             op = next) {
            next = TAILQ_NEXT(op, asking_link);
            ask_for_steps(op);
        }
    }
}

void ops_add(kvf_client *client, kvf_op *op)
{
    op->wanted_count = op_step_count(op);
    op->is_asking = true;
    TAILQ_INSERT_TAIL(&client->ops, op, link);
    TAILQ_INSERT_TAIL(&window_of(op)->asking, op, asking_link);
    fence_watch(op);
    link_wake_by(client, op->deadline_ns);
}

static uint32_t last_chunk_in(const kvf_op *op, uint32_t step_count)
{
    uint32_t chunk = 0;
    for (const struct step *step = op_step(op, 0); step < op_step(op, step_count); step++) {
        chunk = MAX(chunk, step->runs[step->run_count - 1].chunk);
    }
    return chunk;
}

void op_derive_keys(kvf_op *op, kvf_prompt *prompt)
{
    kvf_client *client = op->client;
    bool goes_on = true;
    for (uint32_t count = 1; goes_on; count = MIN(count * KEYED_GROWTH, op_step_count(op))) {
        kvf_status status = plan_fill_keys(&op->plan, prompt, last_chunk_in(op, count));
        pthread_mutex_lock(&client->lock);
        if (op->is_asking && status == KVF_OK) {
            op->keyed_count = count;
            ask_for_steps(op);
        } else if (op->is_asking) {
            op_end(op, status);
            ops_ask(client);
        }
        goes_on = op->is_asking && count < op_step_count(op);
        link_send(client);
        pthread_mutex_unlock(&client->lock);
    }
}

uint64_t ops_end_overdue(kvf_client *client, uint64_t now_ns)
{
    uint64_t next_ns = NO_DEADLINE;
    for (kvf_op *op = TAILQ_FIRST(&client->ops), *next; op; op = next) {
        next = TAILQ_NEXT(op, link);
        if (op->status == KVF_PENDING && op->deadline_ns <= now_ns) {
            op_end(op, KVF_TIMEOUT);
        } else if (op->status == KVF_PENDING) {
            next_ns = MIN(next_ns, op->deadline_ns);
        }
    }
    return next_ns;
}

// Returns whether any is still unreleased.
static bool end_ops_on(kvf_client *client, const kvf_pages *pages, kvf_status status)
{
    bool has_unreleased = false;
    for (kvf_op *op = TAILQ_FIRST(&client->ops), *next; op; op = next) {
        next = TAILQ_NEXT(op, link);
        if (pages && op->plan.pages != pages) {
            continue;
        }
        if (op->status == KVF_PENDING) {
            op_end(op, status);
        }
        has_unreleased |= !op->is_released;
    }
    ops_ask(client);
    link_send(client);
    return has_unreleased;
}

void ops_drain(kvf_client *client, const kvf_pages *pages, kvf_status status)
{
    while (end_ops_on(client, pages, status)) {
        pthread_cond_wait(&client->changed, &client->lock);
    }
}
