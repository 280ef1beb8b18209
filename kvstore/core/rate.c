#include "kvstore/core/rate.h"

#include "base/clock.h"
#include "base/util.h"

#define LEAST_BYTES (4.0 * MIB)
#define REMEMBERED_BYTES (64.0 * MIB)

void rate_begin(struct rate *rate, uint64_t now_ns)
{
    if (rate->busy_count++ == 0) {
        rate->since_ns = now_ns;
    }
}

void rate_end(struct rate *rate, uint64_t bytes, uint64_t now_ns)
{
    ASSERT(rate->busy_count > 0);
    rate->busy_count--;
    now_ns = MAX(now_ns, rate->since_ns);
    if (bytes > 0) {
        double kept = REMEMBERED_BYTES / (REMEMBERED_BYTES + (double)bytes);
        rate->bytes = rate->bytes * kept + (double)bytes;
        rate->busy_ns = rate->busy_ns * kept + (double)(now_ns - rate->since_ns);
    }
    rate->since_ns = now_ns;
}

uint64_t rate_bytes_per_second(const struct rate *rate)
{
    return rate->bytes < LEAST_BYTES
               ? 0
               : 1 + (uint64_t)(rate->bytes * (double)NS_PER_SECOND / MAX(rate->busy_ns, 1));
}
