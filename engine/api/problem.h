// Why a request is refused, as OpenAI's clients expect to be told.
#ifndef KVFERRY_ENGINE_API_PROBLEM_H
#define KVFERRY_ENGINE_API_PROBLEM_H

#include "base/buffer.h"

// Each has its HTTP status and its `code`.
enum problem_kind {
    PROBLEM_NONE,
    PROBLEM_BAD_HTTP,
    PROBLEM_BAD_JSON,
    PROBLEM_MISSING,
    PROBLEM_BAD_TYPE,
    PROBLEM_BAD_VALUE,
    PROBLEM_UNKNOWN_FIELD,
    PROBLEM_UNSUPPORTED,
    PROBLEM_TOO_LONG,
    PROBLEM_BAD_KEY,
    PROBLEM_NO_MODEL,
    PROBLEM_NO_ROUTE,
    PROBLEM_BAD_METHOD,
    PROBLEM_TOO_LARGE,
    PROBLEM_QUEUE_FULL,
    PROBLEM_ENGINE,
    PROBLEM_NO_MEMORY,
    PROBLEM_NO_STORE,
    PROBLEM_STOPPING,
    PROBLEM_NO_REPLICA,
    PROBLEM_REPLICA_FAILED,
    PROBLEM_REPLICA_TIMEOUT,
};

// Starts as {0}, and keeps the first thing that went wrong: read on, and check `kind` once.
struct problem {
    enum problem_kind kind;
    char param[128]; // or ""
    char message[1024];
};

// `param` may be NULL. Otherwise the message is "'param' " and then the format.
PRINTF_LIKE(4)
void problem_set(struct problem *problem, enum problem_kind kind, const char *param,
                 const char *format, ...);
void problem_set_no_memory(struct problem *problem);

// For a request that the HTTP service itself has refused with `status`.
void problem_set_refusal(struct problem *problem, int status, uint64_t max_body_bytes);

int problem_status(const struct problem *problem);

// Appends {"error": {"message", "type", "param", "code"}}.
void problem_write(const struct problem *problem, struct buffer *json);

#endif
