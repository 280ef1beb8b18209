#include "engine/api/call.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <event2/buffer.h>

#include "base/clock.h"
#include "engine/api/handoff_json.h"
#include "engine/api/jobs.h"
#include "engine/api/replies.h"
#include "engine/api/sse.h"

enum {
    MAX_QUICK_BODY_BYTES = 256 * 1024,
    MAX_QUICK_ANSWER_VALUES = 4096 // the loop writes out no more numbers than this by itself
};

// The job behind a choice.
struct run {
    struct call *call;
    struct choice *choice;
    struct job *job; // NULL after its last event
    uint64_t last_token_ns;
};

struct call {
    LIST_ENTRY(call) link;
    struct api *api;
    struct exchange *exchange; // NULL once the client has its answer, or has gone
    struct sse stream;         // has the exchange too, from when its headers are sent
    uint64_t arrived_ns;
    struct run *runs; // one for each choice
    size_t job_count;
    size_t unfinished_count; // of choices
    struct task task;
    bool is_with_worker;
    atomic_bool is_unwanted; // a worker need not begin

    // A worker's while it has the task.
    struct evbuffer *body;
    struct request request;
    struct answer answer;
    struct problem problem;
    struct buffer json;
};

static bool generates(enum request_kind kind)
{
    return kind == REQUEST_COMPLETION || kind == REQUEST_CHAT;
}

// Whatever enters this file from the loop ends with this.
static void free_if_over(struct call *call)
{
    if (call->exchange || call->is_with_worker || call->job_count > 0) {
        return;
    }
    LIST_REMOVE(call, link);
    for (size_t i = 0; i < call->answer.choice_count; i++) {
        choice_free(&call->answer.choices[i]);
    }
    free(call->answer.choices);
    free(call->runs);
    request_free(&call->request);
    buffer_free(&call->json);
    free(call);
}

static void let_go(struct call *call)
{
    call->exchange = NULL;
    call->is_unwanted = true;
    for (size_t i = 0; call->job_count > 0 && i < call->answer.choice_count; i++) {
        if (call->runs[i].job && !call->runs[i].choice->finish_reason) {
            engine_abort(call->api->params->engine, call->runs[i].job);
        }
    }
}

static void break_off(struct call *call, const struct problem *problem)
{
    if (call->stream.exchange) {
        call->api->status_counts[problem_status(problem)]++;
        sse_break_off(&call->stream, problem);
    } else {
        reply_problem(call->api, call->exchange, problem);
    }
    let_go(call);
}

static void break_off_for_memory(struct call *call)
{
    struct problem problem = {0};
    problem_set_no_memory(&problem);
    break_off(call, &problem);
}

static void on_gone(void *context)
{
    struct call *call = context;
    call->api->status_counts[STATUS_CLIENT_LEFT]++;
    let_go(call);
    free_if_over(call);
}

static void end_stream_if_over(struct call *call)
{
    bool is_complete = call->unfinished_count == 0 && sse_catch_up(&call->stream);
    if (call->stream.failed) {
        break_off_for_memory(call);
    } else if (is_complete) {
        call->api->status_counts[HTTP_OK]++;
        sse_end(&call->stream);
        let_go(call);
    }
}

static void on_sent(void *context)
{
    struct call *call = context;
    sse_catch_up(&call->stream);
    end_stream_if_over(call);
    free_if_over(call);
}

static void hand_to(struct workers *workers, struct call *call, void (*run)(void *),
                    void (*finish)(void *))
{
    call->task = (struct task){.run = run, .finish = finish, .context = call};
    call->is_with_worker = true;
    workers_submit(workers, &call->task);
}

static void write_whole(void *context)
{
    struct call *call = context;
    write_json(answer_whole(&call->answer), &call->json);
}

static void send_whole(struct call *call)
{
    reply_json(call->api, call->exchange, &call->json);
    let_go(call);
}

static void on_written(void *context)
{
    struct call *call = context;
    call->is_with_worker = false;
    if (call->exchange) {
        send_whole(call);
    }
    free_if_over(call);
}

static void answer_in_one_piece(struct call *call)
{
    const struct request *request = &call->request;
    size_t value_count = 0;
    for (size_t i = 0; i < call->answer.choice_count; i++) {
        const struct choice *choice = &call->answer.choices[i];
        value_count += (size_t)choice->token_count * (1 + request->sampling.top_count);
        if (request->echoes || request->returns_token_ids) {
            value_count += BUFFER_COUNT(choice->prompt->tokens, uint32_t);
        }
    }
    if (value_count > MAX_QUICK_ANSWER_VALUES) {
        hand_to(call->api->bulk_workers, call, write_whole, on_written);
    } else {
        write_whole(call);
        send_whole(call);
    }
}

static void time_token(struct run *run)
{
    struct call *call = run->call;
    uint64_t now_ns = clock_now_ns();
    if (run->choice->token_count > 0) {
        histogram_add(&call->api->between_tokens[call->request.kind], now_ns - run->last_token_ns);
    } else {
        histogram_add(&call->api->first_token[call->request.kind], now_ns - call->arrived_ns);
    }
    run->last_token_ns = now_ns;
}

// With no lease the answer still says that the prompt was prefilled, so that it counts as lost.
static void note_handoff(struct call *call, bool is_given)
{
    struct handoff *handoff = &call->answer.handoff;
    *handoff = (struct handoff){.role = HANDOFF_TAKE};
    if (is_given) {
        handoff->id = call->request.handoff.id;
        engine_name_node(call->api->params->engine, handoff->node);
    }
}

static void take_token(struct run *run, const struct engine_event *event)
{
    struct call *call = run->call;
    time_token(run);
    if (call->request.handoff.role == HANDOFF_GIVE && run == call->runs) {
        note_handoff(call, event->is_given);
    }
    bool is_taken = choice_take(run->choice, event);
    if (run->choice->finish_reason) {
        call->unfinished_count--;
        if (run->job) {
            engine_abort(call->api->params->engine, run->job);
        }
    }
    if (!is_taken) {
        break_off_for_memory(call);
    } else if (call->stream.exchange) {
        sse_offer(&call->stream, run->choice);
        end_stream_if_over(call);
    } else if (call->unfinished_count == 0) {
        answer_in_one_piece(call);
    }
}

static void take_failure(struct call *call, enum finish finish)
{
    const char *failure = engine_failure(call->api->params->engine);
    struct problem problem = {0};
    if (failure) {
        problem_set(&problem, PROBLEM_ENGINE, NULL, "the engine has failed: %s", failure);
    } else if (finish == FINISH_LOST) {
        problem_set(
            &problem, PROBLEM_NO_STORE, NULL,
            "the request is longer than the KV pool, and the store keeps failing to hold the rest");
    } else {
        problem_set_no_memory(&problem);
    }
    break_off(call, &problem);
}

void call_take_event(const struct engine_event *event)
{
    struct run *run = event->owner;
    struct call *call = run->call;
    if (event->finish != FINISH_NONE) {
        run->job = NULL;
        call->job_count--;
    }
    if (call->exchange && !run->choice->finish_reason) {
        if (event->finish == FINISH_ABORT || event->finish == FINISH_ERROR ||
            event->finish == FINISH_LOST) {
            take_failure(call, event->finish);
        } else {
            take_token(run, event);
        }
    }
    free_if_over(call);
}

static bool start_jobs(struct call *call, size_t count)
{
    jobs_prepare(&call->request);
    evutil_secure_rng_get_bytes(&call->answer.id, sizeof call->answer.id);
    call->answer.created_seconds = clock_wall_us() / 1000000;
    call->answer.choices = calloc(count, sizeof *call->answer.choices);
    call->runs = calloc(count, sizeof *call->runs);
    if (!call->answer.choices || !call->runs) {
        return false;
    }
    call->answer.choice_count = count;
    call->unfinished_count = count;
    for (uint32_t i = 0; i < count; i++) {
        choice_start(&call->answer.choices[i], &call->request, &call->api->model, i);
        struct run *run = &call->runs[i];
        *run = (struct run){.call = call, .choice = &call->answer.choices[i]};
        struct job_params params = job_for_choice(&call->request, i);
        params.owner = run;
        if (engine_submit(call->api->params->engine, &params, &run->job) != KVF_OK) {
            return false;
        }
        call->job_count++;
    }
    return true;
}

// An empty queue takes any request, or one with many choices could never run.
static bool has_room(const struct api *api, uint64_t waiting_count, size_t more,
                     struct problem *problem)
{
    if (waiting_count == 0 || waiting_count + more <= api->params->max_waiting) {
        return true;
    }
    problem_set(problem, PROBLEM_QUEUE_FULL, NULL,
                "the queue is full at its limit of %u (--max-waiting): try again later",
                api->params->max_waiting);
    return false;
}

static void generate(struct call *call)
{
    struct api *api = call->api;
    size_t count = call->request.prompt_count * call->request.n;
    if (!has_room(api, engine_waiting_count(api->params->engine), count, &call->problem)) {
        break_off(call, &call->problem);
    } else if (!start_jobs(call, count)) {
        break_off_for_memory(call);
    } else if (call->request.streams) {
        call->stream = (struct sse){.exchange = call->exchange, .answer = &call->answer};
        sse_begin(&call->stream);
    }
}

static void read_body(void *context)
{
    struct call *call = context;
    // A hand-off is read even for a client that has left, so that its lease can be ended.
    if (!call->is_unwanted ||
        evbuffer_search(call->body, HANDOFF_FIELD, strlen(HANDOFF_FIELD), NULL).pos >= 0) {
        size_t size_bytes = evbuffer_get_length(call->body);
        const char *body = (const char *)evbuffer_pullup(call->body, -1);
        if (body || size_bytes == 0) {
            request_read(&call->request, &call->api->model, body, size_bytes, &call->problem);
        } else {
            problem_set_no_memory(&call->problem);
        }
        if (call->problem.kind == PROBLEM_NONE && !generates(call->request.kind)) {
            write_whole(call);
        }
    }
    evbuffer_free(call->body);
}

static void on_read(void *context)
{
    struct call *call = context;
    call->is_with_worker = false;
    call->api->reading_count--;
    // A request that is merely turned away keeps its lease, for the next engine that is asked.
    if (!call->exchange || problem_status(&call->problem) == HTTP_BADREQUEST) {
        jobs_decline(call->api->params->engine, &call->request);
    }
    if (call->exchange && call->problem.kind != PROBLEM_NONE) {
        break_off(call, &call->problem);
    } else if (call->exchange && generates(call->request.kind)) {
        generate(call);
    } else if (call->exchange) {
        send_whole(call);
    }
    free_if_over(call);
}

void call_start(struct api *api, struct exchange *exchange, enum request_kind kind)
{
    struct problem problem = {0};
    uint64_t job_count = generates(kind) ? engine_waiting_count(api->params->engine) : 0;
    if (!has_room(api, job_count + api->reading_count, 1, &problem)) {
        reply_problem(api, exchange, &problem);
        return;
    }
    struct call *call = malloc(sizeof *call);
    struct evbuffer *body = call ? evbuffer_new() : NULL;
    if (!body) {
        free(call);
        problem_set_no_memory(&problem);
        reply_problem(api, exchange, &problem);
        return;
    }
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(exchange_request(exchange)));
    *call = (struct call){
        .api = api,
        .exchange = exchange,
        .arrived_ns = clock_now_ns(),
        .body = body,
        .request = {.kind = kind},
        .answer = {.request = &call->request, .model = &api->model},
    };
    LIST_INSERT_HEAD(&api->calls, call, link);
    api->reading_count++;
    exchange_watch(exchange, (struct exchange_watcher){on_gone, on_sent, call});
    bool is_small = evbuffer_get_length(body) <= MAX_QUICK_BODY_BYTES;
    hand_to(is_small ? api->quick_workers : api->bulk_workers, call, read_body, on_read);
}

void calls_break_off(struct api *api, const struct problem *problem)
{
    for (struct call *next, *call = LIST_FIRST(&api->calls); call; call = next) {
        next = LIST_NEXT(call, link);
        if (call->exchange) {
            break_off(call, problem);
            free_if_over(call);
        }
    }
}
