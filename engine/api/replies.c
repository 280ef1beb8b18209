#include "engine/api/replies.h"

static void reply(struct api *api, struct exchange *exchange, int status, const struct buffer *json)
{
    if (api->is_draining) {
        exchange_add_header(exchange, "Connection", "close");
    }
    api->status_counts[status]++;
    exchange_reply(exchange, status, "application/json", json->data, json->failed ? 0 : json->size);
}

void reply_json(struct api *api, struct exchange *exchange, const struct buffer *json)
{
    struct problem problem = {0};
    if (json->failed) {
        problem_set_no_memory(&problem);
        reply_problem(api, exchange, &problem);
    } else {
        reply(api, exchange, HTTP_OK, json);
    }
}

void reply_problem(struct api *api, struct exchange *exchange, const struct problem *problem)
{
    if (problem->kind == PROBLEM_QUEUE_FULL) {
        exchange_add_header(exchange, "Retry-After", "1");
    } else if (problem->kind == PROBLEM_BAD_KEY) {
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    }
    struct buffer json = {0};
    problem_write(problem, &json);
    reply(api, exchange, problem_status(problem), &json);
    buffer_free(&json);
}
