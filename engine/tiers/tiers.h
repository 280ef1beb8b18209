// The engine's client of the store: it restores and saves KV for the scheduler, on all ranks.
//
// The engine's thread makes these calls. Lookups have their own thread, and only the save of a long
// sequence waits for the store.
#ifndef KVFERRY_ENGINE_TIERS_TIERS_H
#define KVFERRY_ENGINE_TIERS_TIERS_H

#include "base/metrics.h"
#include "engine/tiers/handoffs.h"
#include "engine/tiers/joint.h"

struct tiers_report {
    uint64_t failed_lookups;
    uint64_t failed_loads;
    uint64_t failed_saves;
    uint64_t passed_over_tokens;
    struct histogram restores; // from admission until the KV is there, of those that loaded any
    uint64_t handoffs[HANDOFF_RESULTS];
    char node[KVF_NODE_BYTES];
};

// What the tiers keep for one sequence. Starts as {0}, but for the salt and what it hands off.
struct tiers_entry {
    char *salt;
    kvf_prompt *prompt;
    struct handoff_entry handoff;
    bool was_prefetched; // since its last restore
    bool lost_a_load;    // that was all or nothing; the next goes by chunk, and is the last
    bool came_long;
    uint64_t failing_since_ns; // of a long sequence whose last save failed
};

struct tiers;

kvf_status tiers_open(const struct tiers_params *params, const struct model *model,
                      struct ranks *ranks, struct tiers **tiers);

// Call it with no transfer left. The store is asked to flush.
void tiers_close(struct tiers *tiers);

// When a sequence has been added to the scheduler, and when that forgets it.
void tiers_meet(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                const struct scheduler *scheduler);
void tiers_forget(struct tiers *tiers, struct tiers_entry *entry);

// From any thread: see engine_decline and engine_facts.
void tiers_decline(const struct tiers *tiers, const struct handoff *handoff);
uint64_t tiers_find_room(struct tiers *tiers, uint64_t prompt_bytes);

const struct rank_pages *tiers_pages(const struct tiers *tiers);

// The scheduler's hooks of these names.
bool tiers_restore(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                   const struct scheduler *scheduler);
bool tiers_save(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                uint32_t end_token);

// Has the store bring a waiting sequence's KV into RAM. It does so once, however often it is
// called.
void tiers_prefetch(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry);

// For a step's overlapping sequence: what its layers await on this rank, and by which id the
// followers know that. When the step is over, the second tells the scheduler how the load ended.
struct layer_gate tiers_gate(const struct tiers *tiers, const struct sequence *sequence,
                             uint64_t *load_id);
void tiers_end_overlap(struct tiers *tiers, const struct sequence *sequence,
                       struct scheduler *scheduler);

// Gives new lookups a moment, so that a miss need not cost its sequence a step.
void tiers_await_lookups(struct tiers *tiers);

// Tells the scheduler of the transfers that are over. Returns whether it has anything new to do.
bool tiers_poll(struct tiers *tiers, struct scheduler *scheduler);
bool tiers_are_busy(const struct tiers *tiers);
struct tiers_report tiers_report(const struct tiers *tiers);

#endif
