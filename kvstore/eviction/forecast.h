// Learns how soon the chunks of each kind come back, and from that what one is worth at each age.
//
// The rate of return at an age is the returns seen at that age, over the time that chunks have
// spent waiting at it. The worth is the most returns for each unit of time in the cache that
// keeping the chunk can still give, over all choices of how long: its Gittins index.
#ifndef KVFERRY_KVSTORE_EVICTION_FORECAST_H
#define KVFERRY_KVSTORE_EVICTION_FORECAST_H

#include "kvstore/eviction/census.h"

struct forecast {
    float worth[KINDS][AGES + 1]; // at the start of each age
};

// From the evidence of each kind. With none, all kinds are alike and the older is worth less.
void forecast_revise(struct forecast *forecast, const struct evidence *seen);

float forecast_worth(const struct forecast *forecast, uint32_t kind, uint64_t age);

#endif
