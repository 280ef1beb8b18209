#include "tools/route/front.h"

#include <string.h>

#include "base/metrics.h"
#include "tools/route/forward.h"
#include "tools/route/headers.h"

static void check_drain(const struct router *router, struct problem *problem)
{
    if (router->is_draining) {
        problem_set(problem, PROBLEM_STOPPING, NULL, "the router is shutting down");
    }
}

static void get_health(struct router *router, struct exchange *exchange, struct problem *problem)
{
    check_drain(router, problem);
    if (!fleet_has_untried(router->fleet, &(struct tried){0})) {
        problem_set(problem, PROBLEM_NO_REPLICA, NULL, "no replica is healthy");
    }
    if (problem->kind == PROBLEM_NONE) {
        exchange_reply(exchange, HTTP_OK, "text/plain", "ok\n", strlen("ok\n"));
    }
}

static void write_prefills(const struct router *router, struct buffer *out)
{
    static const char *const results[PREFILL_RESULTS] = {"skipped", "overlapped", "in_turn",
                                                         "failed", "dropped"};
    metrics_declare(out, "route_prefills_total", "counter", "Prompts, by how they were prefilled.");
    for (size_t i = 0; i < PREFILL_RESULTS; i++) {
        metrics_sample(out, "route_prefills_total", "result", results[i],
                       router->prefill_counts[i]);
    }
}

static void get_metrics(struct router *router, struct exchange *exchange, struct problem *problem)
{
    struct buffer out = {0};
    metrics_declare(&out, "route_requests_total", "counter",
                    "Answers by status; 499 if the client left before one began.");
    for (int status = HTTP_OK; status < UPSTREAM_STATUS_LIMIT; status++) {
        if (status == HTTP_OK || router->status_counts[status] > 0) {
            char number[16];
            snprintf(number, sizeof number, "%d", status);
            metrics_sample(&out, "route_requests_total", "status", number,
                           router->status_counts[status]);
        }
    }
    metrics_declare(&out, "route_requests_open", "gauge", "Requests that are being answered.");
    metrics_sample(&out, "route_requests_open", NULL, NULL,
                   http_service_exchange_count(router->service) - 1); // but for this one
    metrics_declare(&out, "route_retries_total", "counter", "Requests sent to a further replica.");
    metrics_sample(&out, "route_retries_total", NULL, NULL, router->retry_count);
    metrics_declare(&out, "route_broken_answers_total", "counter",
                    "Answers that had begun and were broken off.");
    metrics_sample(&out, "route_broken_answers_total", NULL, NULL, router->broken_count);
    fleet_write_metrics(router->fleet, router->prefillers, &out);
    if (router->prefillers) {
        write_prefills(router, &out);
    }
    if (out.failed) {
        problem_set_no_memory(problem);
    } else {
        exchange_reply(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", out.data,
                       out.size);
    }
    buffer_free(&out);
}

static const char *name_method(enum evhttp_cmd_type method)
{
    static const struct {
        enum evhttp_cmd_type method;
        const char *name;
    } names[] = {
        {EVHTTP_REQ_GET, "GET"},         {EVHTTP_REQ_HEAD, "HEAD"},   {EVHTTP_REQ_POST, "POST"},
        {EVHTTP_REQ_PUT, "PUT"},         {EVHTTP_REQ_PATCH, "PATCH"}, {EVHTTP_REQ_DELETE, "DELETE"},
        {EVHTTP_REQ_OPTIONS, "OPTIONS"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (names[i].method == method) {
            return names[i].name;
        }
    }
    return NULL;
}

// Clients share the connections to a replica, so it must not read a request otherwise than we did.
static void check_form(struct evhttp_request *request, struct problem *problem)
{
    const char *target = evhttp_request_get_uri(request);
    bool is_path = *target == '/';
    for (const char *letter = target; *letter; letter++) {
        is_path = is_path && (unsigned char)*letter > ' ';
    }
    if (!is_path) {
        problem_set(problem, PROBLEM_BAD_HTTP, NULL, "the request's target is not a path");
    }
    const struct evkeyval *header = NULL;
    TAILQ_FOREACH(header, evhttp_request_get_input_headers(request), next) {
        if (!header_is_well_formed(header->key, header->value)) {
            problem_set(problem, PROBLEM_BAD_HTTP, NULL, "the header '%.100s' is malformed",
                        header->key);
        }
    }
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static void hand_on(struct router *router, struct exchange *exchange, const char *path,
                    struct problem *problem)
{
    struct evhttp_request *request = exchange_request(exchange);
    const char *method = name_method(evhttp_request_get_command(request));
    if (!method) {
        exchange_add_header(exchange, "Allow", "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS");
        problem_set(problem, PROBLEM_BAD_METHOD, NULL, "the router does not pass this method on");
    }
    check_form(request, problem);
    check_drain(router, problem);
    if (problem->kind == PROBLEM_NONE) {
        forward_start(router, exchange, method, ends_with(path, "/completions"));
    }
}

void front_handle(struct exchange *exchange, void *context)
{
    struct router *router = context;
    struct evhttp_request *request = exchange_request(exchange);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    path = path ? path : "";
    bool is_health = strcmp(path, "/health") == 0;
    struct problem problem = {0};
    if (!is_health && strcmp(path, "/metrics") != 0) {
        hand_on(router, exchange, path, &problem);
    } else if (!(evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))) {
        exchange_add_header(exchange, "Allow", "GET, HEAD");
        problem_set(&problem, PROBLEM_BAD_METHOD, NULL, "%s takes only GET", path);
    } else if (is_health) {
        get_health(router, exchange, &problem);
    } else {
        get_metrics(router, exchange, &problem);
    }
    if (problem.kind != PROBLEM_NONE) {
        router->status_counts[problem_status(&problem)] += !is_health;
        forward_refuse(router, exchange, &problem);
    }
}

void front_explain(int status, struct buffer *json, void *context)
{
    struct router *router = context;
    struct problem problem = {0};
    problem_set_refusal(&problem, status, router->params->max_body_bytes);
    bool is_in_range = status > 0 && status < UPSTREAM_STATUS_LIMIT;
    router->status_counts[is_in_range ? status : HTTP_BADREQUEST]++;
    problem_write(&problem, json);
}
