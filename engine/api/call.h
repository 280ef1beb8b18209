// The life of a POST: read on a worker, run as jobs of the engine, and answered.
//
// A call frees itself once it has no client, no job and no task left.
#ifndef KVFERRY_ENGINE_API_CALL_H
#define KVFERRY_ENGINE_API_CALL_H

#include "engine/api/state.h"

// Takes over the exchange.
void call_start(struct api *api, struct exchange *exchange, enum request_kind kind);

// Gives an event of the engine to the call whose job it is about.
void call_take_event(const struct engine_event *event);

// Tells every client that still waits, and aborts its jobs.
void calls_break_off(struct api *api, const struct problem *problem);

#endif
