// Medians and tails.
#ifndef KVFERRY_TOOLS_BENCH_PERCENTILE_H
#define KVFERRY_TOOLS_BENCH_PERCENTILE_H

#include <stddef.h>

// Sorts the values, of which there must be some, and interpolates between the two nearest ranks.
double percentile(double *values, size_t count, double percent);

#endif
