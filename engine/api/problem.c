#include "engine/api/problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <event2/http.h>

#include "base/text.h"
#include "engine/api/json.h"

static const struct {
    int status;
    const char *code;
} kinds[] = {
    [PROBLEM_NONE] = {200, NULL},
    [PROBLEM_BAD_HTTP] = {400, "invalid_http"},
    [PROBLEM_BAD_JSON] = {400, "invalid_json"},
    [PROBLEM_MISSING] = {400, "missing_required_parameter"},
    [PROBLEM_BAD_TYPE] = {400, "invalid_type"},
    [PROBLEM_BAD_VALUE] = {400, "invalid_value"},
    [PROBLEM_UNKNOWN_FIELD] = {400, "unknown_parameter"},
    [PROBLEM_UNSUPPORTED] = {400, "unsupported_parameter"},
    [PROBLEM_TOO_LONG] = {400, "context_length_exceeded"},
    [PROBLEM_BAD_KEY] = {401, "invalid_api_key"},
    [PROBLEM_NO_MODEL] = {404, "model_not_found"},
    [PROBLEM_NO_ROUTE] = {404, "unknown_url"},
    [PROBLEM_BAD_METHOD] = {405, "method_not_allowed"},
    [PROBLEM_TOO_LARGE] = {413, "request_too_large"},
    [PROBLEM_QUEUE_FULL] = {429, "queue_full"},
    [PROBLEM_ENGINE] = {500, "engine_failed"},
    [PROBLEM_NO_MEMORY] = {503, "out_of_memory"},
    [PROBLEM_NO_STORE] = {503, "store_unavailable"},
    [PROBLEM_STOPPING] = {503, "shutting_down"},
    [PROBLEM_NO_REPLICA] = {503, "no_healthy_replica"},
    [PROBLEM_REPLICA_FAILED] = {502, "replica_failed"},
    [PROBLEM_REPLICA_TIMEOUT] = {504, "replica_timeout"},
};

void problem_set(struct problem *problem, enum problem_kind kind, const char *param,
                 const char *format, ...)
{
    if (problem->kind != PROBLEM_NONE) {
        return;
    }
    problem->kind = kind;
    size_t used = 0;
    if (param) {
        snprintf(problem->param, sizeof problem->param, "%s", param);
        used = snprintf(problem->message, sizeof problem->message, "'%s' ", problem->param);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem->message + used, sizeof problem->message - used, format, arguments);
    va_end(arguments);
}

void problem_set_no_memory(struct problem *problem)
{
    problem_set(problem, PROBLEM_NO_MEMORY, NULL, "the server is out of memory");
}

void problem_set_refusal(struct problem *problem, int status, uint64_t max_body_bytes)
{
    if (status == HTTP_ENTITYTOOLARGE) {
        problem_set(problem, PROBLEM_TOO_LARGE, NULL,
                    "the body is larger than %s (--max-body-size), or its chunks are malformed",
                    format_size(max_body_bytes).text);
    } else if (status == HTTP_SERVUNAVAIL) {
        problem_set_no_memory(problem);
    } else {
        problem_set(problem, PROBLEM_BAD_HTTP, NULL,
                    "the request line or a header is malformed, unsupported or too long");
    }
}

int problem_status(const struct problem *problem)
{
    return kinds[problem->kind].status;
}

static const char *type_of(const struct problem *problem)
{
    switch (problem->kind) {
    case PROBLEM_BAD_KEY:
        return "authentication_error";
    case PROBLEM_QUEUE_FULL:
        return "rate_limit_error";
    default:
        return problem_status(problem) >= 500 ? "server_error" : "invalid_request_error";
    }
}

void problem_write(const struct problem *problem, struct buffer *json)
{
    json_t *message = text_to_json(problem->message, strlen(problem->message));
    json_t *param =
        *problem->param ? text_to_json(problem->param, strlen(problem->param)) : json_null();
    write_json(json_pack("{s:{s:o, s:s, s:o, s:s}}", "error", "message", message, "type",
                         type_of(problem), "param", param, "code", kinds[problem->kind].code),
               json);
}
