// Log-probabilities in the shapes of the two routes.
#ifndef KVFERRY_ENGINE_API_LOGPROBS_H
#define KVFERRY_ENGINE_API_LOGPROBS_H

#include "engine/api/choice.h"

// Of the tokens that the client has not been given yet. JSON's null if the request wants none, and
// NULL for lack of memory.
json_t *logprobs_to_json(const struct choice *choice);

#endif
