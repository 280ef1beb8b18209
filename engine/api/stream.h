// An answer as server-sent events.
//
// While a client is behind, its tokens wait in their choices and later leave in one chunk. So a
// slow reader costs what one that does not stream costs, and loses nothing.
#ifndef KVFERRY_ENGINE_API_STREAM_H
#define KVFERRY_ENGINE_API_STREAM_H

#include "base/http_service.h"
#include "engine/api/answer.h"

// Set the first two members and zero the rest.
struct stream {
    struct exchange *exchange;
    const struct answer *answer;
    size_t next_choice; // to catch up on
    bool failed;        // for lack of memory
};

void stream_begin(struct stream *stream);

// Sends the news of a choice, unless the client is behind.
void stream_offer(struct stream *stream, struct choice *choice);

// Offers the news of every choice in turn. True if none is left.
bool stream_catch_up(struct stream *stream);

// Both end the exchange. The second sends all the text that there is, and then the error.
void stream_end(struct stream *stream);
void stream_break_off(struct stream *stream, const struct problem *problem);

#endif
