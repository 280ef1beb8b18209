// An answer as server-sent events.
//
// While a client is behind, its tokens wait in their choices and later leave together. So a
// slow reader costs what one that does not stream costs, and loses nothing.
#ifndef KVFERRY_ENGINE_API_SSE_H
#define KVFERRY_ENGINE_API_SSE_H

#include "base/http_service.h"
#include "engine/api/answer.h"

// Set the first two members and zero the rest.
struct sse {
    struct exchange *exchange;
    const struct answer *answer;
    size_t next_choice; // to catch up on
    bool failed;        // for lack of memory
};

void sse_begin(struct sse *stream);

// Sends the news of a choice, unless the client is behind.
void sse_offer(struct sse *stream, struct choice *choice);

// Offers the news of every choice in turn. True if none is left.
bool sse_catch_up(struct sse *stream);

// Both end the exchange. The second sends all the text that there is, and then the error.
void sse_end(struct sse *stream);
void sse_break_off(struct sse *stream, const struct problem *problem);

#endif
