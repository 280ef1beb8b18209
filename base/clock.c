#include "base/clock.h"

#include <time.h>

#include "base/util.h"

static uint64_t read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t clock_now_ns(void)
{
    return read_ns(CLOCK_MONOTONIC);
}

uint64_t clock_wall_us(void)
{
    return read_ns(CLOCK_REALTIME) / 1000;
}

uint32_t ms_until(uint64_t deadline_ns)
{
    uint64_t now_ns = clock_now_ns();
    if (deadline_ns <= now_ns) {
        return 0;
    }
    return (uint32_t)divide_up(MIN(deadline_ns - now_ns, INT32_MAX * NS_PER_MS), NS_PER_MS);
}
