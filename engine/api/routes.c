#include "engine/api/routes.h"

#include <stdlib.h>
#include <string.h>

#include <openssl/crypto.h>

#include "base/digest.h"
#include "engine/api/call.h"
#include "engine/api/replies.h"

#define MODEL_PREFIX "/v1/models/"

static void check_health(struct api *api, struct problem *problem)
{
    const char *failure = engine_failure(api->params->engine);
    if (failure) {
        problem_set(problem, PROBLEM_STOPPING, NULL, "the engine has failed: %s", failure);
    } else if (api->is_draining) {
        problem_set(problem, PROBLEM_STOPPING, NULL, "the server is shutting down");
    }
}

static void get_health(struct api *api, struct exchange *exchange, const char *path)
{
    (void)path;
    struct problem problem = {0};
    check_health(api, &problem);
    if (problem.kind != PROBLEM_NONE) {
        reply_problem(api, exchange, &problem);
    } else {
        exchange_reply(exchange, HTTP_OK, "text/plain", "ok\n", strlen("ok\n"));
    }
}

static void write_latency(struct buffer *out, const char *name, const char *help,
                          const struct histogram *histograms)
{
    metrics_declare(out, name, "histogram", help);
    metrics_histogram(out, name, "completions", &histograms[REQUEST_COMPLETION]);
    metrics_histogram(out, name, "chat", &histograms[REQUEST_CHAT]);
}

static void get_metrics(struct api *api, struct exchange *exchange, const char *path)
{
    (void)path;
    struct buffer out = {0};
    engine_metrics(api->params->engine, &out);
    metrics_declare(&out, "http_requests_total", "counter",
                    "Requests that have ended, by status; 499 if the client left first.");
    for (int status = HTTP_OK; status < STATUS_LIMIT; status++) {
        if (status == HTTP_OK || api->status_counts[status] > 0) {
            metrics_sample(&out, "http_requests_total", "status",
                           field_name_format("%d", status).text, api->status_counts[status]);
        }
    }
    metrics_declare(&out, "http_requests_open", "gauge", "Requests that are being answered.");
    metrics_sample(&out, "http_requests_open", NULL, NULL,
                   http_service_exchange_count(api->service) - 1); // but for this one
    write_latency(&out, "time_to_first_token_seconds",
                  "From the last byte of a request to the first token of each choice.",
                  api->first_token);
    write_latency(&out, "time_between_tokens_seconds", "From one token of a choice to its next.",
                  api->between_tokens);
    if (out.failed) {
        reply_json(api, exchange, &out);
    } else {
        exchange_reply(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", out.data,
                       out.size);
    }
    buffer_free(&out);
}

static void get_models(struct api *api, struct exchange *exchange, const char *path)
{
    bool is_list = strncmp(path, MODEL_PREFIX, strlen(MODEL_PREFIX)) != 0;
    struct problem problem = {0};
    if (!is_list) {
        check_model_name(&api->model, path + strlen(MODEL_PREFIX), &problem);
    }
    if (problem.kind != PROBLEM_NONE) {
        reply_problem(api, exchange, &problem);
        return;
    }
    json_t *model = json_pack("{s:s, s:s, s:I, s:s, s:I}", "id", api->model.name, "object", "model",
                              "created", (json_int_t)api->started_seconds, "owned_by", "kvferry",
                              "max_model_len", (json_int_t)api->model.facts.max_model_len);
    struct buffer json = {0};
    write_json(is_list ? json_pack("{s:s, s:[o]}", "object", "list", "data", model) : model, &json);
    reply_json(api, exchange, &json);
    buffer_free(&json);
}

static const struct route {
    const char *path; // a last "/" takes anything behind it
    void (*get)(struct api *api, struct exchange *exchange, const char *path);
    enum request_kind kind; // of the POST, if there is no `get`
    bool is_for_monitors;   // needs no key, and answers during a drain
} routes[] = {
    {"/v1/completions", .kind = REQUEST_COMPLETION},
    {"/v1/chat/completions", .kind = REQUEST_CHAT},
    {"/tokenize", .kind = REQUEST_TOKENIZE},
    {"/detokenize", .kind = REQUEST_DETOKENIZE},
    {"/v1/models", .get = get_models},
    {MODEL_PREFIX, .get = get_models},
    {"/health", .get = get_health, .is_for_monitors = true},
    {"/metrics", .get = get_metrics, .is_for_monitors = true},
};

static const struct route *find_route(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        size_t length = strlen(routes[i].path);
        if (strncmp(path, routes[i].path, length) == 0 &&
            (!path[length] || path[length - 1] == '/')) {
            return &routes[i];
        }
    }
    return NULL;
}

static kvf_digest digest_of_key(const char *key)
{
    struct hasher hasher = hasher_start("api key");
    hasher_add_text(&hasher, key);
    return hasher_finish(&hasher);
}

// Digests are compared, so that the time taken tells neither the key's bytes nor its length.
static bool has_key(struct evhttp_request *request, const char *key)
{
    static const char scheme[] = "Bearer ";
    const char *header =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0) {
        return false;
    }
    kvf_digest given = digest_of_key(header + strlen(scheme));
    kvf_digest wanted = digest_of_key(key);
    return CRYPTO_memcmp(&given, &wanted, sizeof given) == 0;
}

static void check_request(struct api *api, struct exchange *exchange, const struct route *route,
                          const char *path, struct problem *problem)
{
    struct evhttp_request *request = exchange_request(exchange);
    bool is_for_monitors = route && route->is_for_monitors;
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    if (!is_for_monitors && api->params->api_key && !has_key(request, api->params->api_key)) {
        problem_set(problem, PROBLEM_BAD_KEY, NULL,
                    "the API key is missing or wrong: send 'Authorization: Bearer KEY'");
    } else if (!route) {
        problem_set(problem, PROBLEM_NO_ROUTE, NULL, "there is no route '%.200s'", path);
    } else if (!(method & (route->get ? EVHTTP_REQ_GET | EVHTTP_REQ_HEAD : EVHTTP_REQ_POST))) {
        exchange_add_header(exchange, "Allow", route->get ? "GET, HEAD" : "POST");
        problem_set(problem, PROBLEM_BAD_METHOD, NULL, "%s takes only %s", route->path,
                    route->get ? "GET" : "POST");
    } else if (!is_for_monitors) {
        check_health(api, problem);
    }
}

void route_request(struct exchange *exchange, void *context)
{
    struct api *api = context;
    const char *encoded =
        evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange_request(exchange)));
    char *path = evhttp_uridecode(encoded ? encoded : "", false, NULL);
    const struct route *route = path ? find_route(path) : NULL;
    struct problem problem = {0};
    if (path) {
        check_request(api, exchange, route, path, &problem);
    } else {
        problem_set_no_memory(&problem);
    }
    if (!route || problem.kind != PROBLEM_NONE) {
        reply_problem(api, exchange, &problem);
    } else if (route->get) {
        route->get(api, exchange, path);
    } else {
        call_start(api, exchange, route->kind);
    }
    free(path);
}

void explain_refusal(int status, struct buffer *json, void *context)
{
    struct api *api = context;
    struct problem problem = {0};
    problem_set_refusal(&problem, status, api->params->max_body_bytes);
    api->status_counts[status > 0 && status < STATUS_LIMIT ? status : HTTP_BADREQUEST]++;
    problem_write(&problem, json);
}
