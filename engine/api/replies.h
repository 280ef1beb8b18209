// Answers that are sent in one piece. Each ends its exchange, and is counted by its status.
#ifndef KVFERRY_ENGINE_API_REPLIES_H
#define KVFERRY_ENGINE_API_REPLIES_H

#include "engine/api/state.h"

// A buffer that has failed becomes an error.
void reply_json(struct api *api, struct exchange *exchange, const struct buffer *json);
void reply_problem(struct api *api, struct exchange *exchange, const struct problem *problem);

#endif
