#include "tools/bench/percentile.h"

#include <stdlib.h>

#include "base/util.h"

static int by_value(const void *a, const void *b)
{
    double first = *(const double *)a;
    double second = *(const double *)b;
    return (first > second) - (first < second);
}

double percentile(double *values, size_t count, double percent)
{
    ASSERT(count > 0);
    qsort(values, count, sizeof *values, by_value);
    double rank = percent / 100 * (double)(count - 1);
    size_t below = (size_t)rank;
    size_t above = MIN(below + 1, count - 1);
    return values[below] + (rank - (double)below) * (values[above] - values[below]);
}
