#include "tools/route/forward.h"

#include <stdlib.h>

#include <event2/buffer.h>

#include "tools/route/headers.h"
#include "tools/route/prefill.h"
#include "tools/route/prefixes.h"

enum {
    MAX_UNSENT_BYTES = 64 * 1024,
    MAX_INLINE_BODY_BYTES = 16 * 1024, // a larger one is parsed by a worker, so that streams flow
    STATUS_CLIENT_LEFT = 499,
};

struct forward {
    LIST_ENTRY(forward) link;
    struct router *router;
    struct exchange *exchange; // NULL once it has ended
    struct evbuffer *body;     // not the exchange's, which may end while a worker reads
    struct upstream_request request;
    struct buffer hashes;
    struct task reading;
    bool is_with_worker;

    bool may_split; // between a prefill and a decode, and then it has `bodies`
    struct bodies bodies;
    struct prefill *prefill;
    struct buffer decode_body;

    struct tried tried;
    struct replica *replica; // with `upstream`, the present attempt
    struct upstream *upstream;
    const struct upstream_head *head; // the upstream's, while it is kept from the client
    bool has_begun;
    bool found_full; // some replica answered 429
};

void forward_refuse(struct router *router, struct exchange *exchange, const struct problem *problem)
{
    if (router->is_draining) {
        exchange_add_header(exchange, "Connection", "close");
    }
    if (problem->kind == PROBLEM_QUEUE_FULL || problem->kind == PROBLEM_NO_REPLICA) {
        exchange_add_header(exchange, "Retry-After", "1");
    }
    struct buffer json = {0};
    problem_write(problem, &json);
    exchange_reply(exchange, problem_status(problem), "application/json", json.data,
                   json.failed ? 0 : json.size);
    buffer_free(&json);
}

static void hang_up(struct forward *forward)
{
    upstream_close(forward->upstream);
    forward->upstream = NULL;
    forward->head = NULL;
}

static void end_attempt(struct forward *forward)
{
    hang_up(forward);
    if (forward->replica) {
        fleet_give_back(forward->router->fleet, forward->replica);
        forward->replica = NULL;
    }
}

// For when its exchange has ended.
static void release(struct forward *forward)
{
    forward->exchange = NULL;
    if (forward->is_with_worker) {
        return;
    }
    end_attempt(forward);
    forward->router->prefill_counts[PREFILL_SKIPPED] +=
        !forward->prefill && forward->hashes.size > 0;
    prefill_close(forward->prefill);
    LIST_REMOVE(forward, link);
    bodies_free(&forward->bodies);
    buffer_free(&forward->decode_body);
    evbuffer_free(forward->body);
    buffer_free(&forward->hashes);
    free(forward);
}

// An answer that has begun has no place for the problem, so its client sees it break.
static void fail(struct forward *forward, const struct problem *problem)
{
    struct router *router = forward->router;
    if (forward->has_begun) {
        router->broken_count++;
        exchange_break_off(forward->exchange);
    } else {
        router->status_counts[problem_status(problem)]++;
        forward_refuse(router, forward->exchange, problem);
    }
    release(forward);
}

static bool can_retry(const struct forward *forward)
{
    return !forward->has_begun && forward->tried.count <= forward->router->params->retry_count &&
           fleet_has_untried(forward->router->fleet, &forward->tried);
}

static bool add_header(void *exchange, const char *name, const char *value)
{
    exchange_add_header(exchange, name, value);
    return true;
}

static void pass_head_on(struct forward *forward)
{
    const struct upstream_head *head = forward->head;
    if (!head) {
        return;
    }
    headers_pass_answer(&head->headers, add_header, forward->exchange);
    if (forward->router->is_draining) {
        exchange_add_header(forward->exchange, "Connection", "close");
    }
    exchange_begin_as(forward->exchange, head->status, head->reason);
    forward->router->status_counts[head->status]++;
    forward->head = NULL;
    forward->has_begun = true;
}

// A decode that was told early is asked anew if its prefill fails, so until its first token the
// client gets nothing of it.
static bool on_head(void *argument, const struct upstream_head *head)
{
    struct forward *forward = argument;
    if (head->status == STATUS_TOO_MANY || head->status == STATUS_BAD_GATEWAY ||
        head->status == HTTP_SERVUNAVAIL) {
        forward->replica->failure_count++;
        forward->found_full |= head->status == STATUS_TOO_MANY;
        if (can_retry(forward)) {
            return false;
        }
    }
    forward->head = head;
    if (!forward->prefill) {
        pass_head_on(forward);
    }
    return true;
}

static enum upstream_flow on_body(void *argument, const char *bytes, size_t size_bytes)
{
    struct forward *forward = argument;
    pass_head_on(forward);
    if (exchange_unsent_bytes(forward->exchange) >= MAX_UNSENT_BYTES) {
        return UPSTREAM_LATER;
    }
    return exchange_write(forward->exchange, bytes, size_bytes) ? UPSTREAM_TAKEN : UPSTREAM_STOP;
}

static void attempt(struct forward *forward);

// The log names the replica. Clients are not told its address.
static void on_end(void *argument, enum upstream_end end, const char *why)
{
    struct forward *forward = argument;
    if (end == UPSTREAM_COMPLETE) {
        pass_head_on(forward);
        exchange_end(forward->exchange);
        release(forward);
        return;
    }
    replica_note_end(forward->replica, end,
                     forward->has_begun ? "during an answer" : "before an answer", why);
    struct problem problem = {0};
    if (end == UPSTREAM_SILENT) { // the work may just be long, and would be as long elsewhere
        problem_set(&problem, PROBLEM_REPLICA_TIMEOUT, NULL,
                    "the replica sent nothing for %u ms (--replica-timeout-ms)",
                    forward->request.silence_timeout_ms);
    } else if (can_retry(forward)) {
        attempt(forward);
        return;
    } else if (forward->found_full) {
        problem_set(&problem, PROBLEM_QUEUE_FULL, NULL, "the replicas that answer are full");
    } else {
        problem_set(&problem, PROBLEM_REPLICA_FAILED, NULL,
                    "no replica answered, of %zu tried: the last %s", forward->tried.count,
                    end == UPSTREAM_UNREACHABLE ? "could not be reached"
                                                : "dropped the connection or did not speak HTTP");
    }
    fail(forward, &problem);
}

// Sends the request to its replica, once a prefill has something to tell it.
static void send_request(void *argument)
{
    struct forward *forward = argument;
    if (forward->has_begun) {
        return;
    }
    hang_up(forward);
    struct upstream_request request = forward->request;
    if (forward->prefill) {
        json_t *handoff = prefill_handoff(forward->prefill);
        if (!handoff && prefill_is_going(forward->prefill)) {
            return;
        }
        bodies_write_decode(&forward->bodies, json_incref(handoff), &forward->decode_body);
        request.body = forward->decode_body.data;
        request.body_bytes = forward->decode_body.size;
    }
    const struct replica *replica = forward->replica;
    struct upstream_watcher watcher = {on_head, on_body, on_end, forward};
    if (forward->decode_body.failed ||
        upstream_open(forward->router->transfers, replica->address.text, replica->origin->authority,
                      &request, watcher, &forward->upstream) != KVF_OK) {
        struct problem problem = {0};
        problem_set_no_memory(&problem);
        fail(forward, &problem);
    }
}

static bool is_worth_a_prefill(const struct forward *forward, size_t known_count)
{
    size_t new_count = BUFFER_COUNT(forward->hashes, uint64_t) - known_count;
    return new_count * PREFIX_BLOCK_TOKENS >= forward->router->params->min_prefill_tokens;
}

static void attempt(struct forward *forward)
{
    struct router *router = forward->router;
    end_attempt(forward);
    router->retry_count += forward->tried.count > 0;
    size_t known_count = 0;
    forward->replica = fleet_take(router->fleet, &forward->hashes, &forward->tried, &known_count);
    if (!forward->replica) {
        struct problem problem = {0};
        problem_set(&problem, PROBLEM_NO_REPLICA, NULL, "no replica is healthy");
        fail(forward, &problem);
        return;
    }
    if (!forward->prefill && forward->may_split && is_worth_a_prefill(forward, known_count)) {
        forward->prefill = prefill_start(&(struct prefill_params){
            router, &forward->request, &forward->hashes, &forward->bodies, send_request, forward});
    }
    send_request(forward);
}

static void on_client_gone(void *argument)
{
    struct forward *forward = argument;
    forward->router->status_counts[STATUS_CLIENT_LEFT] += !forward->has_begun;
    release(forward);
}

static void on_client_ready(void *argument)
{
    struct forward *forward = argument;
    if (forward->upstream) {
        upstream_resume(forward->upstream);
    }
}

static void read_body(void *argument)
{
    struct forward *forward = argument;
    json_t *request = NULL;
    if (read_json_object(forward->request.body, forward->request.body_bytes, &request) == KVF_OK) {
        prefixes_read(request, &forward->hashes);
        forward->may_split = forward->router->prefillers && is_worth_a_prefill(forward, 0) &&
                             bodies_prepare(&forward->bodies, request);
        json_decref(request);
    }
}

static void on_body_read(void *argument)
{
    struct forward *forward = argument;
    forward->is_with_worker = false;
    if (forward->exchange) {
        attempt(forward);
    } else {
        release(forward);
    }
}

static struct forward *make_forward(struct router *router, struct exchange *exchange,
                                    const char *method)
{
    struct evhttp_request *asked = exchange_request(exchange);
    struct forward *forward = malloc(sizeof *forward);
    struct evbuffer *body = forward ? evbuffer_new() : NULL;
    if (!body) {
        free(forward);
        return NULL;
    }
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(asked));
    *forward = (struct forward){
        .router = router,
        .exchange = exchange,
        .body = body,
        .request.method = method,
        .request.target = evhttp_request_get_uri(asked),
        .request.headers = evhttp_request_get_input_headers(asked),
        .request.body = (const char *)evbuffer_pullup(body, -1),
        .request.body_bytes = evbuffer_get_length(body),
        .request.silence_timeout_ms = (uint32_t)router->params->replica_timeout_ms,
        .reading = {.run = read_body, .finish = on_body_read, .context = forward},
    };
    if (!forward->request.body && forward->request.body_bytes > 0) {
        evbuffer_free(body);
        free(forward);
        return NULL;
    }
    return forward;
}

void forward_start(struct router *router, struct exchange *exchange, const char *method,
                   bool has_prompt)
{
    struct forward *forward = make_forward(router, exchange, method);
    if (!forward) {
        struct problem problem = {0};
        problem_set_no_memory(&problem);
        router->status_counts[problem_status(&problem)]++;
        forward_refuse(router, exchange, &problem);
        return;
    }
    LIST_INSERT_HEAD(&router->forwards, forward, link);
    exchange_watch(exchange, (struct exchange_watcher){on_client_gone, on_client_ready, forward});
    if (has_prompt && forward->request.body_bytes > MAX_INLINE_BODY_BYTES) {
        forward->is_with_worker = true;
        workers_submit(router->workers, &forward->reading);
        return;
    }
    if (has_prompt) {
        read_body(forward);
    }
    attempt(forward);
}

void forwards_leave(struct router *router, const struct replica *replica)
{
    uint32_t id = replica->standing.id; // a retired replica is freed with its last request
    for (struct forward *next, *each = LIST_FIRST(&router->forwards); each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->replica && each->replica->standing.id == id && can_retry(each)) {
            each->replica->failure_count++;
            attempt(each);
        } else if (each->prefill) {
            prefill_leave(each->prefill, id);
        }
    }
}

void forwards_break_off(struct router *router, const struct problem *problem)
{
    for (struct forward *next, *each = LIST_FIRST(&router->forwards); each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->exchange) {
            fail(each, problem);
        }
    }
}
