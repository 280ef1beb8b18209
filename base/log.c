#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

enum {
    LINE_BYTES = 1536
};

static const char *const level_names[] = {"debug", "info", "warning", "error"};

static atomic_int lowest_level = KVF_LOG_INFO;
static pthread_mutex_t handler_lock = PTHREAD_MUTEX_INITIALIZER;
static kvf_log_handler handler;
static void *handler_context;

bool log_is_due(uint64_t *last_ns)
{
    uint64_t now_ns = clock_now_ns();
    bool is_due = *last_ns == 0 || now_ns > *last_ns + 10 * NS_PER_SECOND;
    *last_ns = is_due ? now_ns : *last_ns;
    return is_due;
}

kvf_status log_set_level(const char *name)
{
    for (size_t level = 0; level < COUNT_OF(level_names); level++) {
        if (strcasecmp(name, level_names[level]) == 0) {
            lowest_level = (int)level;
            return KVF_OK;
        }
    }
    return FAIL(KVF_INVALID, "'%s' is not a log level: use debug, info, warning or error", name);
}

// A child may be forked while another thread logs.
static void reset_lock(void)
{
    pthread_mutex_init(&handler_lock, NULL);
}

__attribute__((constructor)) static void start_logging(void)
{
    pthread_atfork(NULL, NULL, reset_lock);
    const char *name = getenv("KVFERRY_LOG_LEVEL");
    if (name && *name && log_set_level(name) != KVF_OK) {
        LOG_WARNING("KVFERRY_LOG_LEVEL: %s", kvf_last_error());
    }
}

void kvf_log_set_handler(kvf_log_handler new_handler, void *context)
{
    pthread_mutex_lock(&handler_lock);
    handler = new_handler;
    handler_context = context;
    pthread_mutex_unlock(&handler_lock);
}

static void write_to_stderr(kvf_log_level level, const char *line)
{
    time_t now = time(NULL);
    struct tm parts;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &parts));
    fprintf(stderr, "%s kvferry %s: %s\n", stamp, level_names[level], line);
}

void log_line(kvf_log_level level, const char *format, ...)
{
    if ((int)level < lowest_level) {
        return;
    }
    char raw[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    char line[LINE_BYTES];
    escape_controls(raw, line, sizeof line);

    // The handler runs outside the lock: it may wait for one of its own, such as Python's.
    pthread_mutex_lock(&handler_lock);
    kvf_log_handler call = handler;
    void *context = handler_context;
    pthread_mutex_unlock(&handler_lock);
    if (call) {
        call(context, level, line);
    } else {
        write_to_stderr(level, line);
    }
}

void assertion_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "kvferry: bug at %s:%d: '%s' does not hold\n", file, line, condition);
    abort();
}
