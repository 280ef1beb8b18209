// How fast a drive or a network has lately been, over the time in which it had work.
#ifndef KVFERRY_KVSTORE_CORE_RATE_H
#define KVFERRY_KVSTORE_CORE_RATE_H

#include <stdint.h>

// Starts as {0}.
struct rate {
    uint32_t busy_count;
    uint64_t since_ns;
    double bytes; // older ones count for less
    double busy_ns;
};

void rate_begin(struct rate *rate, uint64_t now_ns);

// `bytes` is 0 for a transfer that failed.
void rate_end(struct rate *rate, uint64_t bytes, uint64_t now_ns);

// 0 until there have been enough bytes to tell.
uint64_t rate_bytes_per_second(const struct rate *rate);

#endif
