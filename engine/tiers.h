// The engine's client of the store: it restores and saves KV for the scheduler.
//
// The engine's thread makes these calls. None waits for the store: lookups have their own thread.
#ifndef KVFERRY_ENGINE_TIERS_H
#define KVFERRY_ENGINE_TIERS_H

#include "base/metrics.h"
#include "engine/model/model.h"
#include "engine/scheduler/scheduler.h"

struct tiers_params {
    const char *socket_path;
    const char *const *store_flags; // NULL unless the store is embedded
    const char *name;
    const char *config_json;
    kvf_digest fingerprint;
    uint32_t timeout_ms; // of a transfer
};

struct tiers_counts {
    uint64_t failed_lookups;
    uint64_t failed_loads;
    uint64_t failed_saves;
    struct histogram restores; // from admission until the KV is there, of those that loaded any
};

// What the tiers keep for one sequence. Starts as {0}, but for the salt.
struct tiers_entry {
    char *salt;
    kvf_prompt *prompt;
};

struct tiers;

kvf_status tiers_open(const struct tiers_params *params, const struct model *model,
                      struct tiers **tiers);

// Call it with no transfer left. The store is asked to flush.
void tiers_close(struct tiers *tiers);

// The scheduler's hooks of these names.
bool tiers_restore(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry);
bool tiers_save(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                uint32_t end_token);

// Gives new lookups a moment, so that a miss need not cost its sequence a step.
void tiers_await_lookups(struct tiers *tiers);

// Tells the scheduler of the transfers that are over. Returns whether there were any.
bool tiers_poll(struct tiers *tiers, struct scheduler *scheduler);
bool tiers_are_busy(const struct tiers *tiers);
const struct tiers_counts *tiers_counts(const struct tiers *tiers);

#endif
