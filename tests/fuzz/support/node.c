#include "tests/fuzz/support/node.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <jansson.h>

#include "base/clock.h"
#include "base/private_fd.h"
#include "kvstore/connection.h"
#include "kvstore/core/report.h"
#include "tests/fuzz/support/network.h"

enum {
    POOL_BYTES = 34 * PAGE_BYTES,
    MOST_ROUNDS = 10000, // of a store that keeps asking to be advanced at once
};

static struct node {
    struct connections connections;
    int wakeup_fd;
    struct client {
        int fd;
        struct buffer input;
    } clients[2];
    bool was_refused;
    bool was_granted;
} node;

struct store_config node_config(void)
{
    return (struct store_config){.socket_path = "unused",
                                 .ram_bytes = POOL_BYTES,
                                 .handoff_bytes = POOL_BYTES / 2,
                                 .learns = true,
                                 .stall_timeout_ms = 600 * 1000,
                                 .no_io_uring = true};
}

static void reconnect(struct client *client)
{
    int fds[2];
    close_fd(&client->fd);
    buffer_clear(&client->input);
    ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) == 0);
    client->fd = fds[0];
    connection_start(&node.connections, fds[1]);
}

struct store *node_open(const struct store_config *config)
{
    node = (struct node){.connections.events = event_base_new(),
                         .wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    ASSERT(store_open(config, node.wakeup_fd, &node.connections.store) == KVF_OK);
    for (size_t i = 0; i < COUNT_OF(node.clients); i++) {
        node.clients[i].fd = -1;
        reconnect(&node.clients[i]);
    }
    node_settle();
    return node.connections.store;
}

// A client copies to and from wherever it is told.
static void check_reply(struct message *reply)
{
    node.was_refused |= reply->frame.status != KVF_OK;
    if (reply->frame.status != KVF_OK) {
        return;
    }
    const uint64_t *offset = NULL;
    while (reply->frame.type == MESSAGE_RESERVE && (offset = MESSAGE_TAKE(reply, uint64_t, 1))) {
        ASSERT(*offset % PAGE_BYTES == 0 && *offset < POOL_BYTES);
    }
    const struct fetched_piece *piece = NULL;
    while (reply->frame.type == MESSAGE_FETCH &&
           (piece = MESSAGE_TAKE(reply, struct fetched_piece, 1))) {
        ASSERT(piece->offset >= PAGE_BYTES && piece->offset + piece->shard_bytes <= POOL_BYTES);
        node.was_granted = true;
    }
}

static void take_replies(struct client *client)
{
    size_t position = 0;
    struct message reply;
    kvf_status status = KVF_OK;
    uint8_t bytes[16 * KIB];
    for (ssize_t size; (size = recv(client->fd, bytes, sizeof bytes, 0)) > 0;) {
        buffer_append(&client->input, bytes, (size_t)size);
    }
    while ((status = wire_next(&client->input, &position, &reply)) == KVF_OK) {
        check_reply(&reply);
    }
    ASSERT(status == KVF_PENDING);
    buffer_drop_front(&client->input, position);
}

static void advance(void)
{
    for (unsigned round = 0; store_advance(node.connections.store) <= clock_now_ns(); round++) {
        ASSERT(round < MOST_ROUNDS);
    }
}

void node_settle(void)
{
    event_base_loop(node.connections.events, EVLOOP_NONBLOCK);
    advance();
    event_base_loop(node.connections.events, EVLOOP_NONBLOCK);
    for (size_t i = 0; i < COUNT_OF(node.clients); i++) {
        take_replies(&node.clients[i]);
    }
}

void frame_step(struct buffer *frames, struct cue cue, uint64_t id, struct input body)
{
    size_t start = wire_begin(frames, cue.type, id, cue.status);
    buffer_append(frames, body.bytes, body.size);
    wire_end(frames, start);
}

void node_act(struct cue cue, struct input body)
{
    struct buffer output = {0};
    if (cue.action == CLIENT_RECONNECTS) {
        reconnect(&node.clients[cue.id % 2]);
    } else if (cue.action == TIME_PASSES) {
        skip_time(10 * cue.id * cue.id);
    } else if (cue.action == CLIENT_SENDS_BYTES) {
        buffer_append(&output, body.bytes, body.size);
    } else {
        frame_step(&output, cue, cue.id, body);
    }
    wire_send(node.clients[cue.action == OTHER_CLIENT_SENDS].fd, &output, NULL);
    buffer_free(&output);
    node_settle();
}

static void check_reports(struct store *store)
{
    struct buffer metrics = {0};
    report_metrics(store, &metrics);
    buffer_free(&metrics);
    char *text = report_json(store);
    json_t *report = text ? json_loads(text, 0, NULL) : NULL;
    ASSERT(json_is_object(report));
    json_decref(report);
    free(text);
}

bool node_close(void)
{
    struct store *store = node.connections.store;
    bool was_sound = store->counters.protocol_errors == 0 && !node.was_refused && node.was_granted;
    check_reports(store);
    connections_close(&node.connections);
    advance();
    uint64_t free_bytes = store->pool.extents.free_pages * PAGE_BYTES;
    ASSERT(store->session_count == 0 && store->engine_count == 0);
    ASSERT(PAGE_BYTES + free_bytes + store_occupancy(store).used_bytes[TIER_RAM] == POOL_BYTES);
    store_close(store);
    event_base_free(node.connections.events);
    close_fd(&node.wakeup_fd);
    for (size_t i = 0; i < COUNT_OF(node.clients); i++) {
        close_fd(&node.clients[i].fd);
        buffer_free(&node.clients[i].input);
    }
    return was_sound;
}

void add_hello(struct buffer *script, enum node_action client)
{
    add_cue(script, client, MESSAGE_HELLO, 0);
    APPEND(script, struct hello_request, PROTOCOL_MAGIC, PROTOCOL_VERSION, PROTOCOL_VERSION, true);
}

void add_store(struct buffer *script, uint8_t chunk, uint64_t shard_bytes)
{
    add_cue(script, CLIENT_SENDS, MESSAGE_RESERVE, chunk);
    append_reserve(script, chunk, shard_bytes);
    add_cue(script, CLIENT_SENDS, MESSAGE_PUBLISH, chunk);
    APPEND(script, kvf_digest, {0});
}
