#include "base/metrics.h"

#include <inttypes.h>

// Whole numbers, since printf's decimal point follows the host program's locale.
static const uint64_t bucket_limits_us[HISTOGRAM_BUCKETS] = {
    10,    25,    50,     100,    250,    500,     1000,    2500,    5000,    10000,
    25000, 50000, 100000, 250000, 500000, 1000000, 2500000, 5000000, 10000000};

void histogram_add(struct histogram *histogram, uint64_t duration_ns)
{
    size_t bucket = 0;
    while (bucket < HISTOGRAM_BUCKETS && duration_ns > bucket_limits_us[bucket] * 1000) {
        bucket++;
    }
    histogram->buckets[bucket]++;
    histogram->total_ns += duration_ns;
}

void metrics_declare(struct buffer *out, const char *name, const char *type, const char *help)
{
    buffer_printf(out, "# HELP kvferry_%s %s\n# TYPE kvferry_%s %s\n", name, help, name, type);
}

static void write_label_value(struct buffer *out, const char *text)
{
    for (; *text; text++) {
        if (*text == '\n') {
            buffer_append(out, "\\n", 2);
            continue;
        }
        if (*text == '"' || *text == '\\') {
            buffer_append(out, "\\", 1);
        }
        buffer_append(out, text, 1);
    }
}

void metrics_sample(struct buffer *out, const char *name, const char *label,
                    const char *label_value, uint64_t value)
{
    buffer_printf(out, "kvferry_%s", name);
    if (label) {
        buffer_printf(out, "{%s=\"", label);
        write_label_value(out, label_value);
        buffer_printf(out, "\"}");
    }
    buffer_printf(out, " %" PRIu64 "\n", value);
}

static void write_seconds(struct buffer *out, uint64_t microseconds)
{
    buffer_printf(out, "%" PRIu64 ".%06" PRIu64, microseconds / 1000000, microseconds % 1000000);
}

void metrics_histogram(struct buffer *out, const char *name, const char *operation,
                       const struct histogram *histogram)
{
    uint64_t count = 0;
    for (size_t bucket = 0; bucket <= HISTOGRAM_BUCKETS; bucket++) {
        count += histogram->buckets[bucket];
        buffer_printf(out, "kvferry_%s_bucket{operation=\"%s\",le=\"", name, operation);
        if (bucket < HISTOGRAM_BUCKETS) {
            write_seconds(out, bucket_limits_us[bucket]);
        } else {
            buffer_printf(out, "+Inf");
        }
        buffer_printf(out, "\"} %" PRIu64 "\n", count);
    }
    buffer_printf(out, "kvferry_%s_sum{operation=\"%s\"} ", name, operation);
    write_seconds(out, histogram->total_ns / 1000);
    buffer_printf(out, "\nkvferry_%s_count{operation=\"%s\"} %" PRIu64 "\n", name, operation,
                  count);
}
