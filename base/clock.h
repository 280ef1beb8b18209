// Time. Everything reads it through here, so that a test can link another clock.
#ifndef KVFERRY_BASE_CLOCK_H
#define KVFERRY_BASE_CLOCK_H

#include <stdint.h>
#include <sys/time.h>

#define NS_PER_MS ((uint64_t)1000 * 1000)
#define NS_PER_SECOND (1000 * NS_PER_MS)
#define NO_DEADLINE UINT64_MAX

// Monotonic: for deadlines and durations.
uint64_t clock_now_ns(void);

// Since 1970: for what must be ordered across restarts.
uint64_t clock_wall_us(void);

static inline uint64_t deadline_after_ms(uint64_t timeout_ms)
{
    return clock_now_ns() + timeout_ms * NS_PER_MS;
}

// Rounded up, and 0 once the deadline has passed.
uint32_t ms_until(uint64_t deadline_ns);

// As a pointer, which is how libevent takes it.
#define TIMEVAL_OF_MS(ms) (&(struct timeval){(time_t)((ms) / 1000), (ms) % 1000 * 1000L})

#endif
