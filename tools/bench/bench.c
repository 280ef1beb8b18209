#include "tools/bench/bench.h"

#include "base/clock.h"
#include "tools/bench/percentile.h"

void samples_add(struct samples *samples, double value)
{
    ASSERT(samples->count < COUNT_OF(samples->values));
    samples->values[samples->count++] = value;
}

double samples_median(struct samples *samples)
{
    return percentile(samples->values, samples->count, 50);
}

double seconds_since(uint64_t start_ns)
{
    return (double)(clock_now_ns() - start_ns) / (double)NS_PER_SECOND;
}

void bench_report(struct bench *bench, struct row row)
{
    double judged = row.baseline_name ? row.value / row.baseline : row.value;
    bool is_met = row.bound == AT_LEAST ? judged >= row.target : judged <= row.target;
    json_t *object =
        json_pack("{ss sf ss}", "name", row.name, "value", row.value, "unit", row.unit);
    if (row.baseline_name) {
        json_object_update_new(object, json_pack("{ss sf sf}", "baseline_name", row.baseline_name,
                                                 "baseline", row.baseline, "ratio", judged));
    }
    if (row.bound != NO_TARGET) {
        json_object_update_new(object,
                               json_pack("{sf sb}", row.bound == AT_LEAST ? "at_least" : "at_most",
                                         row.target, "met", is_met));
    }
    json_array_append_new(bench->rows, object);
    if (bench->json) {
        return;
    }
    printf("%-44s %8.2f %-7s", row.name, row.value, row.unit);
    if (row.baseline_name) {
        printf(" %-18s %8.2f %6.3f", row.baseline_name, row.baseline, judged);
    }
    if (row.bound != NO_TARGET) {
        printf("%*s  %s %g %s", row.baseline_name ? 0 : 35, "",
               row.bound == AT_LEAST ? ">=" : "<=", row.target, is_met ? "met" : "MISSED");
    }
    printf("\n");
    fflush(stdout);
}
