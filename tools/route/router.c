// The event loop, from the first request to the end of the drain.
#include "tools/route/router.h"
#include "base/clock.h"

#include <errno.h>
#include <signal.h>

#include <jansson.h>

#include "base/log.h"
#include "base/status.h"
#include "tools/route/forward.h"
#include "tools/route/front.h"

enum {
    IDLE_TIMEOUT_MS = 60 * 1000,
    LAST_WORDS_MS = 1000 // for clients to take the error that ends a drain
};

struct loop {
    struct router router;
    struct event_base *events;
    struct event *signals[2];
    struct event *timer;
    bool must_move_on; // a signal or the timer has ended the present stage
};

static void on_signal_or_timer(evutil_socket_t number, short what, void *argument)
{
    (void)number;
    (void)what;
    struct loop *loop = argument;
    loop->must_move_on = true;
    loop->router.is_draining = true;
}

static void on_silent_replica(void *router, struct replica *replica)
{
    forwards_leave(router, replica);
}

static void wait_for_clients(struct loop *loop, uint32_t timeout_ms)
{
    loop->must_move_on = false;
    event_add(loop->timer, TIMEVAL_OF_MS(timeout_ms));
    while (!loop->must_move_on && http_service_exchange_count(loop->router.service) > 0) {
        event_base_loop(loop->events, EVLOOP_ONCE);
    }
}

static void drain(struct loop *loop)
{
    struct router *router = &loop->router;
    LOG_INFO("draining %zu requests", http_service_exchange_count(router->service));
    wait_for_clients(loop, (uint32_t)router->params->drain_timeout_ms);
    size_t left_count = http_service_exchange_count(router->service);
    if (left_count > 0) {
        bool is_early = evtimer_pending(loop->timer, NULL);
        LOG_WARNING("aborting %zu requests: %s", left_count,
                    is_early ? "a second signal came" : "--drain-timeout-ms passed");
        struct problem problem = {0};
        problem_set(&problem, PROBLEM_STOPPING, NULL, "the router shut down before an answer came");
        forwards_break_off(router, &problem);
        wait_for_clients(loop, LAST_WORDS_MS);
    }
    http_service_close(router->service);
    router->service = NULL;
    while (!LIST_EMPTY(&router->forwards)) {
        event_base_loop(loop->events, EVLOOP_ONCE);
    }
}

static kvf_status watch_signals(struct loop *loop)
{
    loop->signals[0] = evsignal_new(loop->events, SIGTERM, on_signal_or_timer, loop);
    loop->signals[1] = evsignal_new(loop->events, SIGINT, on_signal_or_timer, loop);
    loop->timer = evtimer_new(loop->events, on_signal_or_timer, loop);
    if (!loop->signals[0] || !loop->signals[1] || !loop->timer ||
        event_add(loop->signals[0], NULL) != 0 || event_add(loop->signals[1], NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    return KVF_OK;
}

// libcurl goes by the precise clock, and a timer on the coarse one may come too early for it.
static struct event_base *make_events(void)
{
    struct event_config *config = event_config_new();
    if (!config) {
        return NULL;
    }
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_NO_CACHE_TIME);
    struct event_base *events = event_base_new_with_config(config);
    event_config_free(config);
    return events;
}

static kvf_status open_parts(struct loop *loop)
{
    struct router *router = &loop->router;
    const struct router_params *params = router->params;
    loop->events = make_events();
    if (!loop->events) {
        return FAIL(KVF_IO_ERROR, "cannot make an event loop: %s", error_text(errno));
    }
    struct http_service_params service = {
        .address = params->address,
        .max_body_bytes = params->max_body_bytes,
        .idle_timeout_ms = IDLE_TIMEOUT_MS,
        .handle = front_handle,
        .explain = front_explain,
        .context = router,
    };
    TRY(http_service_open(loop->events, &service, &router->service));
    TRY(transfers_open(loop->events, &router->transfers));
    TRY(workers_open(loop->events, "kvf-route", &router->workers));
    struct fleet_params fleet = {
        .origins = &params->replicas,
        .prefix_memory_bytes = params->prefix_memory_bytes,
        .dns_interval_ms = (uint32_t)params->dns_interval_ms,
        .health = {router->transfers, (uint32_t)params->health_interval_ms,
                   (uint32_t)params->health_timeout_ms, on_silent_replica, router},
    };
    TRY(fleet_open(&fleet, &router->fleet));
    fleet.origins = &params->prefillers;
    TRY(params->prefillers.size > 0 ? fleet_open(&fleet, &router->prefillers) : KVF_OK);
    return watch_signals(loop);
}

static void close_parts(struct loop *loop)
{
    http_service_close(loop->router.service);
    workers_close(loop->router.workers);
    fleet_close(loop->router.fleet);
    fleet_close(loop->router.prefillers);
    transfers_close(loop->router.transfers);
    struct event *events[] = {loop->signals[0], loop->signals[1], loop->timer};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i]) {
            event_free(events[i]);
        }
    }
    if (loop->events) {
        event_base_free(loop->events);
    }
}

kvf_status router_serve(const struct router_params *params)
{
    struct loop loop = {.router.params = params};
    json_object_seed(0); // before the workers could race to do it
    kvf_status status = open_parts(&loop);
    if (status == KVF_OK) {
        LOG_INFO("routing on %s", http_service_url(loop.router.service).text);
        while (!loop.must_move_on) {
            event_base_loop(loop.events, EVLOOP_ONCE);
        }
        drain(&loop);
    }
    close_parts(&loop);
    return status;
}
