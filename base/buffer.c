#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    FIRST_CAPACITY = 64
};

void *buffer_extend(struct buffer *buffer, size_t size)
{
    if (buffer->failed) {
        return NULL;
    }
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        size_t capacity = MAX(buffer->size + size, 2 * buffer->capacity + FIRST_CAPACITY);
        void *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    buffer->size += size;
    return (char *)buffer->data + buffer->size - size;
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t size)
{
    void *room = size > 0 ? buffer_extend(buffer, size) : NULL;
    if (room) {
        memcpy(room, bytes, size);
    }
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) {
        buffer->failed = true;
        return;
    }
    buffer_append(buffer, text, (size_t)length + 1);
    buffer->size -= buffer->failed ? 0 : 1;
    free(text);
}

void buffer_drop_front(struct buffer *buffer, size_t size)
{
    ASSERT(size <= buffer->size);
    buffer->size -= size;
    if (size > 0 && buffer->size > 0) {
        memmove(buffer->data, (char *)buffer->data + size, buffer->size);
    }
}

void buffer_clear(struct buffer *buffer)
{
    buffer->size = 0;
    buffer->failed = false;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}
