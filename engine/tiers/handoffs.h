// The hand-offs of an engine's sequences. All on the engine's thread, but for handoffs_decline.
//
// A sequence that gives is held until it has its lease. One that takes is held until some of its
// chunks are here, and between its restores until more are.
#ifndef KVFERRY_ENGINE_TIERS_HANDOFFS_H
#define KVFERRY_ENGINE_TIERS_HANDOFFS_H

#include "engine/scheduler/scheduler.h"
#include "engine/tiers/pages.h"

enum handoff_result {
    HANDOFF_GIVEN,
    HANDOFF_NOT_GIVEN,
    HANDOFF_TAKEN,
    HANDOFF_LOST,
    HANDOFF_RESULTS,
};

// What a restore is to do for a sequence that takes.
struct take_plan {
    bool is_taken; // so all that is found is loaded, however little
    bool is_local; // the other nodes have nothing to add
    bool is_last;
    bool is_pulling; // so the lookup may find more of the peer's chunks than have been announced
    uint32_t peer_tokens; // that have come, and that no earlier restore has loaded
};

// Starts as {0}, but for `asked`.
struct handoff_entry {
    struct handoff asked; // its role is HANDOFF_NONE once a take is over
    kvf_handoff *handoff;
    struct sequence *sequence;
    LIST_ENTRY(handoff_entry) held_link;
    uint32_t planned_tokens; // that had come by the last restore
    bool has_lease;
    bool is_met; // a give has its lease, or its taker has ended that already
};

struct handoffs {
    const struct rank_pages *own;
    uint32_t timeout_ms;
    LIST_HEAD(, handoff_entry) held;
    uint64_t complained_ns;
    uint64_t counts[HANDOFF_RESULTS];
    char node[KVF_NODE_BYTES];
};

// `prompt` may be NULL, for lack of memory. A take that is declined only ends its lease.
void handoff_begin(struct handoffs *handoffs, struct handoff_entry *entry,
                   struct sequence *sequence, kvf_prompt *prompt, bool declines);

// Lets go of the sequences that have news, and returns whether there were any.
bool handoffs_poll(struct handoffs *handoffs);

struct take_plan handoff_plan_restore(struct handoff_entry *entry);

// Completes `restored`. After a failure there is no further restore.
void handoff_end_restore(struct handoffs *handoffs, struct handoff_entry *entry,
                         struct take_plan plan, bool has_failed, struct restored *restored);

// Once the sequence's saves are over.
void handoff_end(struct handoff_entry *entry);

void handoffs_decline(const struct handoffs *handoffs, const struct handoff *handoff);

#endif
