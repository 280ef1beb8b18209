// What the tiers are made of, for tiers.c, lookups.c and restores.c.
#ifndef KVFERRY_ENGINE_TIERS_STATE_H
#define KVFERRY_ENGINE_TIERS_STATE_H

#include "engine/tiers/tiers.h"

enum load_kind {
    LOAD_WHOLE,
    LOAD_BY_LAYER,
    LOAD_RAM_FRONT, // the rest is slow to fetch, and another restore will deal with it
    LOAD_BACK,      // while the front is computed
};

struct transfer {
    STAILQ_ENTRY(transfer) link;
    struct sequence *sequence;
    struct tiers_entry *entry;
    uint64_t started_ns;
    struct move move;
    struct joint joint; // not started if a restore has nothing to load

    // Of a restore: what the engine's thread knew when it began,
    struct take_plan take;
    struct costs costs;
    bool device_was_idle;
    bool loads_all; // however slow its tier

    // what the lookup thread found,
    kvf_status lookup_status;
    kvf_match match;
    enum load_kind kind;
    uint32_t passed_over_tokens;
    uint64_t loading_since_ns;

    // and when a LOAD_BACK is given up, once the front is computed.
    uint64_t due_ns;
};

STAILQ_HEAD(transfer_queue, transfer);

struct tiers {
    struct rank_pages own;
    struct joints joints;
    struct handoffs handoffs;
    const struct costs *costs;
    uint32_t layer_count;
    bool always_loads;

    struct transfer_queue moving;
    uint32_t transfer_count;
    bool has_new_lookups;
    uint64_t complained_ns;
    struct tiers_report counts;

    // A restore's prompt is the lookup thread's from `asking` until `answered`.
    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct transfer_queue asking;
    struct transfer_queue answered;
    bool is_closing;
};

// ---- tiers.c ----

kvf_status tiers_update_prompt(const struct tiers *tiers, const struct sequence *sequence,
                               struct tiers_entry *entry);
kvf_status tiers_start_move(struct tiers *tiers, struct transfer *transfer);
void tiers_note_failure(struct tiers *tiers, uint64_t *count, const char *what, kvf_status status);

// ---- lookups.c ----

void *lookups_run(void *tiers);

// ---- restores.c ----

// Lets the sequence compute beside a load that has begun, or gives the load up. Returns whether the
// scheduler has anything new to do.
bool restore_watch(struct tiers *tiers, struct transfer *transfer,
                   const struct scheduler *scheduler);
void restore_end(struct tiers *tiers, const struct transfer *transfer, struct scheduler *scheduler);

#endif
