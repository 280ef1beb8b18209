// The suite "lookup". Its time does not depend on the size of the KV, so that is tiny.
#include "base/clock.h"
#include "base/digest.h"
#include "tools/bench/rig.h"

enum {
    LOOKUP_TOKENS = 128 * 1024,
    LOOKUP_RUN_FACTOR = 20,
};

static kvf_status sample_lookup(const struct rig *rig, struct samples *times)
{
    kvf_prompt *prompt = NULL;
    kvf_match match = {.size = sizeof match};
    uint64_t start_ns = clock_now_ns();
    kvf_status status = rig_prompt(rig, 0, LOOKUP_TOKENS, &prompt);
    status = status == KVF_OK
                 ? kvf_lookup(rig->client, prompt,
                              &KVF_INIT(kvf_lookup_params, .timeout_ms = RIG_TIMEOUT_MS), &match)
                 : status;
    kvf_prompt_free(prompt);
    samples_add(times, seconds_since(start_ns) * 1e3);
    TRY(status);
    return match.tokens == LOOKUP_TOKENS ? KVF_OK : FAIL(KVF_MISS, "the lookup fell short");
}

static kvf_status measure_lookup(struct rig *rig)
{
    struct samples ours = {0};
    struct samples plain = {0};
    TRY(rig_store(rig, 0, LOOKUP_TOKENS, NULL));
    for (uint64_t run = 0; run < LOOKUP_RUN_FACTOR * rig->bench->run_count; run++) {
        TRY(sample_lookup(rig, &ours));
        uint64_t start_ns = clock_now_ns();
        struct hasher hasher = hasher_start_plain();
        hasher_add(&hasher, rig->tokens, LOOKUP_TOKENS * sizeof *rig->tokens);
        hasher_finish(&hasher);
        samples_add(&plain, seconds_since(start_ns) * 1e3);
    }
    bench_report(rig->bench, (struct row){"lookup of 128K tokens", samples_median(&ours), "ms",
                                          "SHA-256 of them", samples_median(&plain), AT_MOST, 2.5});
    return KVF_OK;
}

kvf_status bench_lookup(struct bench *bench)
{
    struct rig_setup setup = {.layer_count = 1,
                              .model_heads = 8,
                              .rank_heads = 8,
                              .row_bytes = 2,
                              .token_count = LOOKUP_TOKENS,
                              .ram_bytes = 64 * MIB};
    return rig_run(bench, setup, measure_lookup);
}
