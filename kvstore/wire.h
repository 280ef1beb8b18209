// Framing, for both ends of the socket.
#ifndef KVFERRY_KVSTORE_WIRE_H
#define KVFERRY_KVSTORE_WIRE_H

#include <sys/un.h>

#include "base/buffer.h"
#include "kvstore/protocol.h"

// A message as received. It points into the input buffer, and is aligned for every body.
struct message {
    struct frame frame;
    const uint8_t *rest; // what has not been taken yet
    size_t rest_bytes;
};

// Takes `count` items from the body, or returns NULL if it is too short.
const void *message_take(struct message *message, size_t item_bytes, size_t count);
#define MESSAGE_TAKE(message, type, count)                                                         \
    ((const type *)message_take(message, sizeof(type), count))

// Takes the rest as text, or returns NULL if it does not end in a NUL.
const char *message_take_text(struct message *message);

// Reads the message at `*position` of `input` and moves on. KVF_PENDING if it is not all there
// yet, KVF_INVALID if this is no frame. A status that no reply can have reads as KVF_IO_ERROR.
kvf_status wire_next(const struct buffer *input, size_t *position, struct message *message);

// Append the body between these two. `wire_begin` returns what `wire_end` needs.
size_t wire_begin(struct buffer *output, enum message_type type, uint64_t id, kvf_status status);
void wire_end(struct buffer *output, size_t start);
void wire_put(struct buffer *output, enum message_type type, uint64_t id, const void *body,
              size_t body_bytes);

// Neither blocks. Both return false once the connection is of no more use.
// A descriptor to pass goes with the first byte sent, and `*passed_fd` then becomes -1.
bool wire_send(int socket_fd, struct buffer *output, int *passed_fd);

// A descriptor that arrives is put in `*received_fd`, or closed if that is NULL.
bool wire_receive(int socket_fd, struct buffer *input, int *received_fd);

kvf_status wire_address(const char *socket_path, struct sockaddr_un *address);

#endif
