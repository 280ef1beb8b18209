#include "engine/api/stops.h"

#include <stdlib.h>
#include <string.h>

// A step of Knuth, Morris and Pratt: how much of the stop string is matched after one more byte.
static uint16_t advance(const struct stop *stop, uint16_t matched, char byte)
{
    while (matched > 0 && (matched == stop->size_bytes || stop->text[matched] != byte)) {
        matched = stop->fallbacks[matched - 1];
    }
    return stop->text[matched] == byte ? matched + 1 : 0;
}

bool stops_add(struct stops *stops, const char *text, size_t size_bytes)
{
    ASSERT(stops->count < MAX_STOPS && size_bytes > 0 && size_bytes <= MAX_STOP_BYTES);
    struct stop stop = {
        .text = malloc(size_bytes),
        .fallbacks = calloc(size_bytes, sizeof *stop.fallbacks),
        .size_bytes = (uint16_t)size_bytes,
    };
    if (!stop.text || !stop.fallbacks) {
        free(stop.text);
        free(stop.fallbacks);
        return false;
    }
    memcpy(stop.text, text, size_bytes);
    for (size_t i = 1; i < size_bytes; i++) {
        stop.fallbacks[i] = advance(&stop, stop.fallbacks[i - 1], text[i]);
    }
    stops->items[stops->count++] = stop;
    return true;
}

void stops_free(struct stops *stops)
{
    for (size_t i = 0; i < stops->count; i++) {
        free(stops->items[i].text);
        free(stops->items[i].fallbacks);
    }
    stops->count = 0;
}

// The length of the longest stop string that this byte completes, or 0.
static size_t take_byte(struct stop_search *search, const struct stops *stops, char byte)
{
    size_t found_bytes = 0;
    for (size_t i = 0; i < stops->count; i++) {
        search->matched[i] = advance(&stops->items[i], search->matched[i], byte);
        if (search->matched[i] == stops->items[i].size_bytes) {
            found_bytes = MAX(found_bytes, search->matched[i]);
        }
    }
    return found_bytes;
}

static void release(struct stop_search *search, size_t kept_bytes, struct buffer *out)
{
    if (search->held.failed) {
        out->failed = true;
        return;
    }
    size_t size_bytes = search->held.size - kept_bytes;
    buffer_append(out, search->held.data, size_bytes);
    buffer_drop_front(&search->held, size_bytes);
}

bool stop_search_push(struct stop_search *search, const struct stops *stops, const char *text,
                      size_t size_bytes, bool may_stop, struct buffer *out)
{
    for (size_t at = 0; at < size_bytes; at++) {
        size_t found_bytes = take_byte(search, stops, text[at]);
        if (found_bytes > 0 && may_stop) {
            buffer_append(&search->held, text, at + 1);
            release(search, stops->stay_in_text ? 0 : found_bytes, out);
            buffer_clear(&search->held);
            return true;
        }
    }
    size_t kept_bytes = 0;
    for (size_t i = 0; i < stops->count && !stops->stay_in_text; i++) {
        kept_bytes = MAX(kept_bytes, search->matched[i]);
    }
    buffer_append(&search->held, text, size_bytes);
    release(search, kept_bytes, out);
    return false;
}

void stop_search_finish(struct stop_search *search, struct buffer *out)
{
    release(search, 0, out);
}

void stop_search_free(struct stop_search *search)
{
    buffer_free(&search->held);
}
