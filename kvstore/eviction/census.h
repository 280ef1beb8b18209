// Counts, for each kind and step of age, the chunks that came back and the time that chunks waited.
//
// Uses that are close in time form a cohort, which takes each step together and merges with its
// neighbour as the steps get longer. So the counts are exact, and no chunk is ever visited.
#ifndef KVFERRY_KVSTORE_EVICTION_CENSUS_H
#define KVFERRY_KVSTORE_EVICTION_CENSUS_H

#include "kvstore/eviction/kinds.h"

enum {
    AGES = 48,          // steps, two to each doubling
    PERIOD_USES = 1024, // the evidence is whole only at multiples of this
};

struct evidence {
    double returns[AGES];
    double waiting[AGES];
};

// Starts as {0}.
struct census {
    struct evidence seen[KINDS];
    double waiters[KINDS][AGES];
};

struct waiter {
    uint64_t since;
    uint32_t kind;
    double weight; // a power of two, so that sums of them do not drift
};

// Call it for each tick of the clock, before that tick's use.
void census_tick(struct census *census, uint64_t now);

void census_note_use(struct census *census, struct waiter waiter);
void census_note_return(struct census *census, struct waiter waiter, uint64_t now);

// Call it as each period starts, before the tick. The evidence so far counts `kept` times as much.
void census_start_period(struct census *census, double kept);

// About the age at which a chunk reaches the step, on average, and the step that goes with an age.
uint64_t age_of_step(uint32_t step);
uint32_t step_of_age(uint64_t age);

#endif
