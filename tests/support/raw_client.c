#include "tests/support/raw_client.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/private_fd.h"
#include "connectors/identity/prompt.h"

static void raw_close(void *argument)
{
    struct raw_client *client = argument;
    if (client->pool) {
        munmap(client->pool, client->pool_bytes);
    }
    close_fd(&client->fd);
    buffer_free(&client->input);
    free(client);
}

struct raw_client *raw_socket(void)
{
    struct raw_client *client = calloc(1, sizeof *client);
    ASSERT(client != NULL);
    client->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    defer(raw_close, client);
    return client;
}

struct raw_client *raw_connect(void)
{
    struct raw_client *client = raw_socket();
    struct sockaddr_un address;
    assert_ok(wire_address(world.socket.text, &address));
    assert_int_equal(connect(client->fd, (struct sockaddr *)&address, sizeof address), 0);
    return client;
}

void raw_send(struct raw_client *client, enum message_type type, uint64_t id, const void *body,
              size_t body_bytes)
{
    struct buffer output = {0};
    wire_put(&output, type, id, body, body_bytes);
    assert_int_equal(send(client->fd, output.data, output.size, MSG_NOSIGNAL), output.size);
    buffer_free(&output);
}

static bool receive(struct raw_client *client, struct message *reply, int *pool_fd)
{
    while (wire_next(&client->input, &client->position, reply) != KVF_OK) {
        assert_int_equal(poll(&(struct pollfd){client->fd, POLLIN, 0}, 1, PATIENCE_MS), 1);
        if (!wire_receive(client->fd, &client->input, pool_fd)) {
            return false;
        }
    }
    return true;
}

bool raw_receive(struct raw_client *client, struct message *reply)
{
    return receive(client, reply, NULL);
}

void raw_hello(struct raw_client *client)
{
    struct hello_request request = {PROTOCOL_MAGIC, PROTOCOL_VERSION, PROTOCOL_VERSION, true};
    raw_send(client, MESSAGE_HELLO, 0, &request, sizeof request);
    struct message reply;
    int pool_fd = -1;
    assert_true(receive(client, &reply, &pool_fd));
    client->pool_bytes = MESSAGE_TAKE(&reply, struct hello_reply, 1)->pool_bytes;
    client->pool = mmap(NULL, client->pool_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pool_fd, 0);
    assert_true(client->pool != MAP_FAILED);
    close_fd(&pool_fd);
}

struct raw_client *raw_greet(void)
{
    struct raw_client *client = raw_connect();
    raw_hello(client);
    return client;
}

static struct shard_run first_shard(const struct text *text)
{
    struct shard_run run = {.head_count = 1, .layer_count = 4, .token_count = SMALL_CHUNK_TOKENS};
    assert_ok(kvf_prompt_key(text->prompt, SMALL_CHUNK_TOKENS, &run.key));
    return run;
}

// Both kinds of grant begin with an offset.
static kvf_status await_grant(struct raw_client *client, uint64_t *offset)
{
    struct message reply;
    assert_true(raw_receive(client, &reply));
    if (reply.frame.status == KVF_OK && offset) {
        *offset = *MESSAGE_TAKE(&reply, uint64_t, 1);
    }
    return reply.frame.status;
}

kvf_status raw_reserve(struct raw_client *client, uint64_t id, const struct text *text,
                       uint64_t shard_bytes, uint32_t timeout_ms, uint64_t *offset)
{
    struct {
        struct reserve_request request;
        struct reserve_run item;
        char description[8];
    } body = {{{1, timeout_ms, -1, false},
               text->prompt->space->shape,
               text->prompt->origin,
               ((struct pool_board *)client->pool)->generation,
               0},
              {.run = first_shard(text), .shard_bytes = shard_bytes},
              "{}"};
    assert_ok(kvf_prompt_key(text->prompt, 0, &body.item.parent));
    raw_send(client, MESSAGE_RESERVE, id, &body, sizeof body);
    return await_grant(client, offset);
}

kvf_status raw_fetch(struct raw_client *client, uint64_t id, const struct text *text,
                     uint64_t *offset)
{
    struct {
        struct fetch_request request;
        struct shard_run run;
    } body = {{1, PATIENCE_MS, -1, true}, first_shard(text)};
    raw_send(client, MESSAGE_FETCH, id, &body, sizeof body);
    return await_grant(client, offset);
}

kvf_status raw_publish(struct raw_client *client, uint64_t id)
{
    raw_send(client, MESSAGE_PUBLISH, id, &(kvf_digest){0}, sizeof(kvf_digest));
    return await_grant(client, NULL);
}
