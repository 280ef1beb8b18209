#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    MESSAGE_BYTES = 1024
};

static _Thread_local char last_error[MESSAGE_BYTES];

const char *kvf_version(void)
{
    return KVF_VERSION;
}

const char *kvf_status_name(kvf_status status)
{
    static const char *const names[] = {
        [KVF_OK] = "ok",
        [KVF_PENDING] = "pending",
        [KVF_MISS] = "miss",
        [KVF_BUSY] = "busy",
        [KVF_CORRUPT] = "corrupt",
        [KVF_TIMEOUT] = "timeout",
        [KVF_CANCELLED] = "cancelled",
        [KVF_UNAVAILABLE] = "unavailable",
        [KVF_PURGED] = "purged",
        [KVF_INVALID] = "invalid",
        [KVF_UNSUPPORTED] = "unsupported",
        [KVF_NO_MEMORY] = "no_memory",
        [KVF_IO_ERROR] = "io_error",
        [KVF_DEVICE_ERROR] = "device_error",
    };
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown";
}

const char *kvf_last_error(void)
{
    return last_error;
}

void set_last_error(const char *format, ...)
{
    char message[MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, sizeof message);
}

const char *error_text(int error_number)
{
    const char *text = strerrordesc_np(error_number);
    return text ? text : "unknown error";
}
