// What steps.c needs of scheduler.c.
#ifndef KVFERRY_ENGINE_SCHEDULER_STATES_H
#define KVFERRY_ENGINE_SCHEDULER_STATES_H

#include "engine/scheduler/scheduler.h"

// Follows every change to a sequence, which may be gone after it.
void scheduler_settle(struct scheduler *scheduler, struct sequence *sequence);
void scheduler_emit(struct scheduler *scheduler, struct sequence *sequence,
                    const struct drawn *drawn, enum finish finish);

// Preempts the victim, if there is one, unless blocks are on their way back already. Returns
// whether anything has changed for the caller, who may ask again.
bool scheduler_make_room(struct scheduler *scheduler, struct sequence *victim);
struct sequence *scheduler_victim_for(const struct scheduler *scheduler, struct sequence *needy);

#endif
