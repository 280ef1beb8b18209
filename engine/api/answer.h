// The JSON of answers, whole or in chunks. The functions give NULL for lack of memory.
#ifndef KVFERRY_ENGINE_API_ANSWER_H
#define KVFERRY_ENGINE_API_ANSWER_H

#include "engine/api/choice.h"

struct answer {
    const struct request *request;
    const struct served_model *model;
    uint64_t id; // random
    uint64_t created_seconds;
    struct choice *choices; // none for /tokenize and /detokenize
    size_t choice_count;
    struct handoff handoff; // for the engine that is to decode, once the first choice has ended
};

json_t *answer_whole(const struct answer *answer);

// What the client has not been given yet of one choice.
json_t *answer_chunk(const struct answer *answer, const struct choice *choice);
json_t *answer_usage_chunk(const struct answer *answer);

#endif
