// One line per event, to standard error or to the caller's handler.
#ifndef KVFERRY_BASE_LOG_H
#define KVFERRY_BASE_LOG_H

#include "base/util.h"
#include "kvferry.h"

// Control characters are escaped, so a user's text cannot forge a line.
PRINTF_LIKE(2) void log_line(kvf_log_level level, const char *format, ...);

#define LOG_DEBUG(...) log_line(KVF_LOG_DEBUG, __VA_ARGS__)
#define LOG_INFO(...) log_line(KVF_LOG_INFO, __VA_ARGS__)
#define LOG_WARNING(...) log_line(KVF_LOG_WARNING, __VA_ARGS__)
#define LOG_ERROR(...) log_line(KVF_LOG_ERROR, __VA_ARGS__)

// For a trouble that every request may meet: true at most every ten seconds. `last_ns` starts as 0.
bool log_is_due(uint64_t *last_ns);

// Takes "debug", "info", "warning" or "error".
kvf_status log_set_level(const char *name);

#endif
