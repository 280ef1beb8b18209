// The event loop, from the first request to the end of the drain.
#include "engine/api/api.h"

#include <errno.h>
#include <signal.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/api/call.h"
#include "engine/api/routes.h"

enum {
    IDLE_TIMEOUT_MS = 60 * 1000,
    LAST_WORDS_MS = 1000, // for clients to take the error that ends a drain
    EVENTS_PER_TURN = 256 // so that a fast engine does not keep us from the sockets
};

struct loop {
    struct api api;
    struct event_base *events;
    struct event *engine_ready;
    struct event *signals[2];
    struct event *timer;
    uint32_t signal_count;
    bool has_events;
};

static void on_engine_ready(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct loop *loop = argument;
    loop->has_events = true;
}

static void on_signal(evutil_socket_t number, short what, void *argument)
{
    (void)number;
    (void)what;
    struct loop *loop = argument;
    loop->signal_count++;
    loop->api.is_draining = true;
}

// It need only end the loop's wait.
static void on_timer(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    (void)argument;
}

static void take_turn(struct loop *loop, uint64_t deadline_ns)
{
    if (deadline_ns != NO_DEADLINE) {
        uint32_t wait_ms = ms_until(deadline_ns);
        event_add(loop->timer, TIMEVAL_OF_MS(wait_ms));
    }
    event_base_loop(loop->events, EVLOOP_ONCE | (loop->has_events ? EVLOOP_NONBLOCK : 0));
    for (int i = 0; loop->has_events && i < EVENTS_PER_TURN; i++) {
        struct engine_event event;
        loop->has_events = engine_next_event(loop->api.params->engine, &event);
        if (loop->has_events) {
            call_take_event(&event);
        }
    }
}

static void wait_for_clients(struct loop *loop, uint32_t timeout_ms, uint32_t max_signal_count)
{
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    while (http_service_exchange_count(loop->api.service) > 0 && clock_now_ns() < deadline_ns &&
           loop->signal_count <= max_signal_count) {
        take_turn(loop, deadline_ns);
    }
}

static void drain(struct loop *loop)
{
    struct api *api = &loop->api;
    api->is_draining = true;
    LOG_INFO("draining %zu requests", http_service_exchange_count(api->service));
    wait_for_clients(loop, api->params->drain_timeout_ms, 1);
    size_t left_count = http_service_exchange_count(api->service);
    if (left_count > 0) {
        LOG_WARNING("aborting %zu requests: %s", left_count,
                    loop->signal_count > 1 ? "a second signal came" : "--drain-timeout-ms passed");
        struct problem problem = {0};
        problem_set(&problem, PROBLEM_STOPPING, NULL,
                    "the server shut down before the answer was complete");
        calls_break_off(api, &problem);
        wait_for_clients(loop, LAST_WORDS_MS, loop->signal_count);
    }
    http_service_close(api->service);
    api->service = NULL;
    while (!LIST_EMPTY(&api->calls)) {
        take_turn(loop, NO_DEADLINE);
    }
}

static kvf_status watch_events(struct loop *loop)
{
    loop->engine_ready = event_new(loop->events, engine_event_fd(loop->api.params->engine),
                                   EV_READ | EV_PERSIST, on_engine_ready, loop);
    loop->signals[0] = evsignal_new(loop->events, SIGTERM, on_signal, loop);
    loop->signals[1] = evsignal_new(loop->events, SIGINT, on_signal, loop);
    loop->timer = evtimer_new(loop->events, on_timer, NULL);
    if (!loop->engine_ready || !loop->signals[0] || !loop->signals[1] || !loop->timer ||
        event_add(loop->engine_ready, NULL) != 0 || event_add(loop->signals[0], NULL) != 0 ||
        event_add(loop->signals[1], NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    return KVF_OK;
}

static kvf_status open_parts(struct loop *loop)
{
    struct api *api = &loop->api;
    json_t *name = json_string(api->model.name);
    bool is_text = name != NULL;
    json_decref(name);
    if (!is_text) {
        return FAIL(KVF_INVALID, "the model's name is not UTF-8: set --served-model-name");
    }
    loop->events = event_base_new();
    if (!loop->events) {
        return FAIL(KVF_IO_ERROR, "cannot make an event loop: %s", error_text(errno));
    }
    struct http_service_params service = {
        .address = api->params->address,
        .max_body_bytes = api->params->max_body_bytes,
        .idle_timeout_ms = IDLE_TIMEOUT_MS,
        .handle = route_request,
        .explain = explain_refusal,
        .context = api,
    };
    TRY(http_service_open(loop->events, &service, &api->service));
    TRY(workers_open(loop->events, "kvf-api-quick", &api->quick_workers));
    TRY(workers_open(loop->events, "kvf-api-bulk", &api->bulk_workers));
    return watch_events(loop);
}

static void close_parts(struct loop *loop)
{
    http_service_close(loop->api.service);
    workers_close(loop->api.quick_workers);
    workers_close(loop->api.bulk_workers);
    struct event *events[] = {loop->engine_ready, loop->signals[0], loop->signals[1], loop->timer};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i]) {
            event_free(events[i]);
        }
    }
    if (loop->events) {
        event_base_free(loop->events);
    }
}

static kvf_status serve(struct loop *loop)
{
    struct api *api = &loop->api;
    LOG_INFO("serving %s on %s", api->model.name, http_service_url(api->service).text);
    while (!api->is_draining && !engine_failure(api->params->engine)) {
        take_turn(loop, NO_DEADLINE);
    }
    drain(loop);
    const char *failure = engine_failure(api->params->engine);
    return failure ? FAIL(KVF_DEVICE_ERROR, "the engine has failed: %s", failure) : KVF_OK;
}

kvf_status api_serve(const struct api_params *params)
{
    struct loop loop = {
        .api = {.params = params, .started_seconds = clock_wall_us() / 1000000},
    };
    loop.api.model = (struct served_model){
        .name = params->model_name,
        .facts = *engine_facts(params->engine),
        .tokenizer = params->tokenizer,
        .chat = params->chat,
    };
    json_object_seed(0); // before the workers could race to do it
    struct sigaction old_action;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, &old_action);
    kvf_status status = open_parts(&loop);
    if (status == KVF_OK) {
        status = serve(&loop);
    }
    close_parts(&loop);
    sigaction(SIGPIPE, &old_action, NULL);
    return status;
}
