// The scheduler's and the tiers' numbers, as Prometheus reads them.
#include "engine/state.h"

struct sample {
    const char *label_value;
    uint64_t value;
};

// `samples` ends with {0}.
static void write_labelled(struct buffer *out, const char *name, const char *type, const char *help,
                           const char *label, const struct sample *samples)
{
    metrics_declare(out, name, type, help);
    for (; samples->label_value; samples++) {
        metrics_sample(out, name, label, samples->label_value, samples->value);
    }
}

static void write_counter(struct buffer *out, const char *name, const char *help, uint64_t value)
{
    metrics_declare(out, name, "counter", help);
    metrics_sample(out, name, NULL, NULL, value);
}

static void write_scheduler(struct buffer *out, const struct scheduler_counts *counts)
{
    write_counter(out, "engine_steps_total", "Forward passes.", counts->steps);
    write_counter(out, "engine_overlapping_steps_total",
                  "Those that began before their load had ended.", counts->overlapping_steps);
    write_counter(out, "engine_computed_tokens_total", "Tokens that went through the model.",
                  counts->rows);
    write_counter(out, "engine_prompt_tokens_total", "Tokens of the prompts that were answered.",
                  counts->prompt_tokens);
    write_labelled(out, "engine_cached_tokens_total", "counter",
                   "Prompt tokens that were not computed, by where their KV was.", "tier",
                   (struct sample[]){{"device", counts->device_tokens},
                                     {"ram", counts->ram_tokens},
                                     {"disk", counts->disk_tokens},
                                     {"peer", counts->peer_tokens},
                                     {0}});
    write_counter(out, "engine_generated_tokens_total", "Tokens of answers.",
                  counts->generated_tokens);
    write_counter(out, "engine_drafted_tokens_total", "Tokens guessed by prompt lookup.",
                  counts->drafted_tokens);
    write_counter(out, "engine_accepted_tokens_total", "Guesses that were right.",
                  counts->accepted_tokens);
    write_counter(out, "engine_preemptions_total", "Times that a job had to give up its blocks.",
                  counts->preemptions);
    write_counter(out, "engine_resumed_tokens_total",
                  "Tokens that preempted jobs got back from the store.", counts->resumed_tokens);
    write_counter(out, "engine_streamed_tokens_total",
                  "Tokens whose KV a step read from the store, layer by layer.",
                  counts->streamed_tokens);
    write_counter(out, "engine_lost_streams_total", "Steps that failed to get those.",
                  counts->lost_streams);
}

void engine_metrics(struct engine *engine, struct buffer *out)
{
    pthread_mutex_lock(&engine->mailbox.lock);
    struct engine_stats stats = engine->mailbox.stats;
    stats.waiting_count += engine->mailbox.arrival_count;
    pthread_mutex_unlock(&engine->mailbox.lock);

    write_labelled(
        out, "engine_jobs", "gauge", "Answers in the making.", "state",
        (struct sample[]){{"waiting", stats.waiting_count}, {"running", stats.active_count}, {0}});
    write_labelled(
        out, "engine_kv_blocks", "gauge",
        "The device's KV blocks. Free ones may still hold a prefix.", "state",
        (struct sample[]){{"used", stats.used_block_count}, {"free", stats.free_block_count}, {0}});
    write_scheduler(out, &stats.scheduler);
    write_labelled(out, "engine_store_failures_total", "counter",
                   "Calls to the store that failed. A miss is no failure.", "operation",
                   (struct sample[]){{"lookup", stats.tiers.failed_lookups},
                                     {"load", stats.tiers.failed_loads},
                                     {"save", stats.tiers.failed_saves},
                                     {0}});
    write_counter(out, "engine_passed_over_tokens_total",
                  "Tokens that the store had, and that were quicker to compute than to load.",
                  stats.tiers.passed_over_tokens);
    const uint64_t *handoffs = stats.tiers.handoffs;
    write_labelled(out, "engine_handoffs_total", "counter",
                   "Prompts prefilled for another engine, and by another for this one.", "result",
                   (struct sample[]){{"given", handoffs[HANDOFF_GIVEN]},
                                     {"not_given", handoffs[HANDOFF_NOT_GIVEN]},
                                     {"taken", handoffs[HANDOFF_TAKEN]},
                                     {"lost", handoffs[HANDOFF_LOST]},
                                     {0}});
    metrics_declare(out, "engine_store_seconds", "histogram",
                    "How long a job that hit waited for its KV.");
    metrics_histogram(out, "engine_store_seconds", "restore", &stats.tiers.restores);
}
