// What the scheduler's files need of each other.
#ifndef KVFERRY_ENGINE_SCHEDULER_STATES_H
#define KVFERRY_ENGINE_SCHEDULER_STATES_H

#include "engine/scheduler/scheduler.h"

// ---- scheduler.c ----

// Follows every change to a sequence, which may be gone after it.
void scheduler_settle(struct scheduler *scheduler, struct sequence *sequence);
void scheduler_emit(struct scheduler *scheduler, struct sequence *sequence,
                    const struct drawn *drawn, enum finish finish);

// Makes an active sequence wait again. Settle it afterwards.
void scheduler_send_back(struct scheduler *scheduler, struct sequence *sequence);

// Gets blocks for its next token, if need be by spilling or preempting. False says to wait.
bool scheduler_find_block(struct scheduler *scheduler, struct sequence *needy);

// What to leave free, so that each active sequence can go on.
uint32_t scheduler_spare_blocks(const struct scheduler *scheduler);

// ---- steps.c ----

void schedule_list(struct schedule *step, struct sequence *sequence, uint32_t first_token,
                   uint32_t row_count, uint32_t draw_count);

// Guesses up to `most` tokens after its last, as far as rows and blocks can be spared.
uint32_t scheduler_draft(struct scheduler *scheduler, const struct schedule *step,
                         struct sequence *sequence, uint32_t most);

// ---- long.c ----

bool long_is_due(const struct scheduler *scheduler, const struct sequence *sequence);
void long_begin(struct scheduler *scheduler, struct sequence *sequence);

// Spills a chunk if that can be done now. If not, the second says whether it soon can.
bool long_spill(struct scheduler *scheduler);
bool long_will_spill(const struct scheduler *scheduler);

// Whether the sequence is too large ever to run beside a long one.
bool long_excludes(const struct scheduler *scheduler, const struct sequence *sequence);

// Spills until so many blocks are free, if the active long sequence can do without them.
bool long_leaves_room(struct scheduler *scheduler, uint32_t block_count);
void long_plan(struct scheduler *scheduler, struct schedule *step);

// Its step has lost keys. It starts over from what the tiers still have.
void long_lose(struct scheduler *scheduler, struct sequence *sequence);

#endif
