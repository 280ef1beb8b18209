// How a failure gets its message.
#ifndef KVFERRY_BASE_STATUS_H
#define KVFERRY_BASE_STATUS_H

#include "base/util.h"
#include "kvferry.h"

// Sets this thread's kvf_last_error. The arguments may include the previous message.
PRINTF_LIKE(1) void set_last_error(const char *format, ...);

// `return FAIL(KVF_INVALID, "why")`. A macro, so that analysers see which status comes back.
#define FAIL(status, ...) (set_last_error(__VA_ARGS__), (status))
#define FAIL_NO_MEMORY() FAIL(KVF_NO_MEMORY, "out of memory")

// Returns early with any status other than KVF_OK.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        kvf_status tried_ = (call);                                                                \
        if (tried_ != KVF_OK) {                                                                    \
            return tried_;                                                                         \
        }                                                                                          \
    } while (0)

// strerror, safe on any thread.
const char *error_text(int error_number);

#endif
