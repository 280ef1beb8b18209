// Hit rates over a range of capacities, for the terminal and as a picture.
#ifndef KVFERRY_TOOLS_REPLAY_CURVE_H
#define KVFERRY_TOOLS_REPLAY_CURVE_H

#include <stdio.h>

#include "kvferry.h"

enum replayed_policy {
    POLICY_DEFAULT,
    POLICY_LRU,
    POLICY_OPTIMAL,
    POLICIES,
};

enum {
    MAX_POINTS = 32
};

extern const char *const policy_names[POLICIES];

// Each capacity is about twice the one before.
struct curve {
    uint64_t block_tokens;
    uint64_t token_bytes; // or 0
    size_t count;
    struct point {
        uint64_t capacity;
        double rates[POLICIES];
    } points[MAX_POINTS];
};

void curve_print(const struct curve *curve, FILE *out);
void curve_print_svg(const struct curve *curve, FILE *out);

#endif
