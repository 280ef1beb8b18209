// Borrowed bytes, which may include NULs.
#ifndef KVFERRY_ENGINE_TOKENIZER_SPAN_H
#define KVFERRY_ENGINE_TOKENIZER_SPAN_H

#include <string.h>

#include "base/buffer.h"

struct span {
    const char *text;
    size_t size;
};

static inline struct span span_of_string(const char *text)
{
    return (struct span){text, strlen(text)};
}

static inline struct span span_of_buffer(const struct buffer *buffer)
{
    return buffer->data ? (struct span){buffer->data, buffer->size} : span_of_string("");
}

static inline struct span span_part(struct span whole, size_t start, size_t end)
{
    return (struct span){whole.text + start, end - start};
}

static inline bool span_starts_with(struct span whole, struct span prefix)
{
    return whole.size >= prefix.size && memcmp(whole.text, prefix.text, prefix.size) == 0;
}

static inline bool span_is(struct span span, const char *text)
{
    return span.size == strlen(text) && span_starts_with(span, span_of_string(text));
}

#endif
