// A client that sends the test's store whatever it is told to, and stops wherever it is told to.
#ifndef KVFERRY_TESTS_SUPPORT_RAW_CLIENT_H
#define KVFERRY_TESTS_SUPPORT_RAW_CLIENT_H

#include "kvstore/wire.h"
#include "tests/support/oracle.h"

struct raw_client {
    int fd;
    struct buffer input;
    size_t position;
    uint8_t *pool; // after raw_greet
    uint64_t pool_bytes;
};

// Each does what the one before does, and more. They are closed when the test ends.
struct raw_client *raw_socket(void);
struct raw_client *raw_connect(void);
struct raw_client *raw_greet(void);

// The last step of raw_greet.
void raw_hello(struct raw_client *client);
void raw_send(struct raw_client *client, enum message_type type, uint64_t id, const void *body,
              size_t body_bytes);

// False if the store has closed the connection. The reply is valid until the next one.
bool raw_receive(struct raw_client *client, struct message *reply);

// These ask for the first head of the text's first chunk, of the small model. They return the
// reply's status, and with KVF_OK where the shard lies in the pool.
kvf_status raw_reserve(struct raw_client *client, uint64_t id, const struct text *text,
                       uint64_t shard_bytes, uint32_t timeout_ms, uint64_t *offset);
kvf_status raw_fetch(struct raw_client *client, uint64_t id, const struct text *text,
                     uint64_t *offset);
kvf_status raw_publish(struct raw_client *client, uint64_t id);

#endif
