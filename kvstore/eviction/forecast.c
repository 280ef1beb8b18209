#include "kvstore/eviction/forecast.h"

#include "base/util.h"

enum {
    // What a guess weighs, in returns. Those of one prompt count for a few at most.
    SCALE_WEIGHT = 4,
    SHAPE_WEIGHT = 32,
    NEARBY_STEPS = 4,
};

static void add_evidence(struct evidence *sum, const struct evidence *seen)
{
    for (size_t i = 0; i < AGES; i++) {
        sum->returns[i] += seen->returns[i];
        sum->waiting[i] += seen->waiting[i];
    }
}

// At each age the guess is scaled to fit the ages nearby, and then yields to what was seen there.
static void estimate_rates(const struct evidence *seen, const double *guess, double *rates)
{
    for (size_t i = 0; i < AGES; i++) {
        double returns = SCALE_WEIGHT;
        double guessed_returns = SCALE_WEIGHT;
        for (size_t near = i - MIN(i, NEARBY_STEPS); near < MIN(i + NEARBY_STEPS + 1, AGES);
             near++) {
            returns += seen->returns[near];
            guessed_returns += guess[near] * seen->waiting[near];
        }
        double scaled = guess[i] * returns / guessed_returns;
        rates[i] = (seen->returns[i] + SHAPE_WEIGHT) / (seen->waiting[i] + SHAPE_WEIGHT / scaled);
    }
}

static void derive_worth(const double *rates, float *worth)
{
    double survival[AGES];
    double stay[AGES]; // how long one that has reached this step spends in it
    for (uint32_t i = 0; i < AGES; i++) {
        double span = (double)(age_of_step(i + 1) - age_of_step(i));
        double half = rates[i] * span / 2;
        double growth = 2 * half * (1 + half); // exp(2 * half) - 1, nearly
        survival[i] = 1 / (1 + growth);
        stay[i] = span * (1 + half) * survival[i];
    }
    for (size_t first = 0; first < AGES; first++) {
        double returns = 0;
        double time = 0;
        double share = 1;
        double best = 0;
        for (size_t i = first; i < AGES; i++) {
            returns += share * stay[i] * rates[i];
            time += share * stay[i];
            share *= survival[i];
            best = returns > best * time ? returns / time : best;
        }
        worth[first] = (float)best;
    }
    worth[AGES] = 0;
}

void forecast_revise(struct forecast *forecast, const struct evidence *seen)
{
    struct evidence all = {0};
    struct evidence families[FAMILIES] = {0};
    for (size_t kind = 0; kind < KINDS; kind++) {
        add_evidence(&all, &seen[kind]);
        add_evidence(&families[kind / DETAILS], &seen[kind]);
    }
    // The first guess gives each doubling of the age an equal share of the returns.
    double first_guess[AGES];
    for (uint32_t i = 0; i < AGES; i++) {
        first_guess[i] = 1 / (double)(AGES * age_of_step(i + 1));
    }
    double common_rates[AGES];
    double family_rates[AGES];
    estimate_rates(&all, first_guess, common_rates);
    for (size_t kind = 0; kind < KINDS; kind++) {
        double rates[AGES];
        if (kind % DETAILS == 0) {
            estimate_rates(&families[kind / DETAILS], common_rates, family_rates);
        }
        estimate_rates(&seen[kind], family_rates, rates);
        derive_worth(rates, forecast->worth[kind]);
    }
}

float forecast_worth(const struct forecast *forecast, uint32_t kind, uint64_t age)
{
    uint32_t step = step_of_age(age);
    uint64_t span = age_of_step(step + 1) - age_of_step(step);
    float part = (float)MIN(age - age_of_step(step), span) / (float)span;
    const float *worth = &forecast->worth[kind][step];
    return worth[0] + part * (worth[1] - worth[0]);
}
