// Finds stop strings in text that comes in pieces, in time linear in the text.
#ifndef KVFERRY_ENGINE_API_STOPS_H
#define KVFERRY_ENGINE_API_STOPS_H

#include "base/buffer.h"

enum {
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 1024
};

struct stop {
    char *text;
    uint16_t *fallbacks; // [i]: the longest prefix that ends text[0..i] and is not all of it
    uint16_t size_bytes;
};

// Starts as {0}. The choices of a request share one.
struct stops {
    struct stop items[MAX_STOPS];
    size_t count;
    bool stay_in_text; // the text ends behind the stop string, and not before it
};

// The text is not empty, and both limits hold. Fails for lack of memory.
bool stops_add(struct stops *stops, const char *text, size_t size_bytes);
void stops_free(struct stops *stops);

// Starts as {0}.
struct stop_search {
    uint16_t matched[MAX_STOPS];
    struct buffer held; // the end of the text, while it may begin a stop string
};

// Appends to `out` what can no longer be part of a stop string. True if the text ends here, at the
// stop string that is complete first; of two such, at the longer. Without `may_stop` those that
// this piece completes are text like any other.
bool stop_search_push(struct stop_search *search, const struct stops *stops, const char *text,
                      size_t size_bytes, bool may_stop, struct buffer *out);

// Appends what is held.
void stop_search_finish(struct stop_search *search, struct buffer *out);
void stop_search_free(struct stop_search *search);

#endif
