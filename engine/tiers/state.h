// What the tiers are made of, for the files that tiers.h stands for.
#ifndef KVFERRY_ENGINE_TIERS_STATE_H
#define KVFERRY_ENGINE_TIERS_STATE_H

#include <stdatomic.h>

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
    bool awaits_blocks; // so the engine's thread is to start it
    uint32_t passed_over_tokens;
    uint64_t loading_since_ns;

    // and when a LOAD_BACK is given up, once the front is computed.
    uint64_t due_ns;
};

STAILQ_HEAD(transfer_queue, transfer);

// What one request may count on, for any thread.
struct store_room {
    double usable_share;         // of a tier's bytes
    _Atomic uint64_t size_bytes; // in the largest tier
    _Atomic uint64_t ram_bytes;
    _Atomic uint64_t due_ns; // when to ask again
    atomic_bool has_warned;
};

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

    uint32_t long_count;              // of sequences that came long
    const struct tiers_entry *holder; // whose chunks the store holds for us
    _Atomic uint64_t hold_id;
    _Atomic uint64_t hold_count;
    struct store_room room;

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

// Sets a restore's kind and tokens, by its match and by what the engine's thread knew.
void lookups_choose_load(struct transfer *transfer);

// ---- restores.c ----

// Starts a load that awaits its blocks, if it can have them.
void restore_place(struct tiers *tiers, struct transfer *transfer, struct scheduler *scheduler);

// Lets the sequence compute beside a load that has begun, or gives the load up. Returns whether the
// scheduler has anything new to do.
bool restore_watch(struct tiers *tiers, struct transfer *transfer,
                   const struct scheduler *scheduler);
void restore_end(struct tiers *tiers, const struct transfer *transfer, struct scheduler *scheduler);

// ---- long.c ----

// Keeps the sequence's chunks from eviction, those to come too, in place of any other's.
void long_hold(struct tiers *tiers, const struct transfer *transfer);
void long_end_hold(struct tiers *tiers, const struct tiers_entry *entry);

// The part of a tier's bytes that one request's KV may fill.
double long_usable_share(const struct model *model);

// Of a save that is over. The second ends a sequence whose saves keep failing.
bool long_save_may_end(const struct transfer *transfer);
void long_note_save(struct tiers *tiers, const struct transfer *transfer,
                    struct scheduler *scheduler);

#endif
