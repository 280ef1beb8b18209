// A growing run of bytes: a message being built, or an array of unknown length.
#ifndef KVFERRY_BASE_BUFFER_H
#define KVFERRY_BASE_BUFFER_H

#include <stdbool.h>

#include "base/util.h"

// Starts as {0}. After an allocation fails every append is ignored, so check `failed` once.
struct buffer {
    void *data;
    size_t size;
    size_t capacity;
    bool failed;
};

#define BUFFER_COUNT(buffer, type) ((buffer).size / sizeof(type))
#define BUFFER_PUSH(buffer, value) buffer_append((buffer), &(value), sizeof(value))

// Adds `size` bytes for the caller to fill. NULL on failure. Earlier pointers become invalid.
void *buffer_extend(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *bytes, size_t size);

// Keeps a NUL behind the text, which `size` does not count.
PRINTF_LIKE(2) void buffer_printf(struct buffer *buffer, const char *format, ...);
void buffer_drop_front(struct buffer *buffer, size_t size);

// Empties it and forgets a failure, but keeps the memory.
void buffer_clear(struct buffer *buffer);
void buffer_free(struct buffer *buffer);

#endif
