// Prometheus's text format. Whoever owns a number counts it; this only writes it out.
#ifndef KVFERRY_BASE_METRICS_H
#define KVFERRY_BASE_METRICS_H

#include "base/buffer.h"

enum {
    HISTOGRAM_BUCKETS = 19
};

// Durations from 10 microseconds to 10 s, and a last bucket for the rest.
struct histogram {
    uint64_t buckets[HISTOGRAM_BUCKETS + 1];
    uint64_t total_ns;
};

void histogram_add(struct histogram *histogram, uint64_t duration_ns);

// The HELP and TYPE lines that go before a metric's samples. Names get "kvferry_" in front.
void metrics_declare(struct buffer *out, const char *name, const char *type, const char *help);

// `label` may be NULL. `label_value` may be any text.
void metrics_sample(struct buffer *out, const char *name, const char *label,
                    const char *label_value, uint64_t value);
void metrics_histogram(struct buffer *out, const char *name, const char *operation,
                       const struct histogram *histogram);

#endif
