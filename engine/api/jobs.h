// A request as the engine takes it: a job for each choice, and a hand-off for each prompt.
#ifndef KVFERRY_ENGINE_API_JOBS_H
#define KVFERRY_ENGINE_API_JOBS_H

#include "engine/api/request.h"

// Draws what the client has left to chance: the seed, and the id of a lease to give.
void jobs_prepare(struct request *request);

// All but the `owner`. It points into the request.
struct job_params job_for_choice(const struct request *request, uint32_t choice);

// Ends the leases that a request came to take, when none of its jobs will run.
void jobs_decline(struct engine *engine, const struct request *request);

#endif
