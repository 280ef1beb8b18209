// What other nodes ask of a store and answer it, while its clients give it reason to ask them.
#include <stdlib.h>

#include "kvstore/peers/messages.h"
#include "tests/fuzz/support/network.h"
#include "tests/fuzz/support/node.h"

#define PEER_ADDRESS "127.0.0.1:2"

enum {
    PEER_NODE = 2, // which is the home of anchor 0
    FIRST_GUEST_LINK = 1 << 30
};

enum peer_action {
    PEER_ASKS = NODE_ACTIONS,
    PEER_ASKS_IN_BYTES, // with no frame put around them
    PEER_ANSWERS,       // the oldest request of that type, unless the cue has an id
    PEER_CALLS,         // as the node of the cue's id, with the body as its address
    PEER_RESTARTS,      // likewise as a node
    READ_ENDS,
    ACTIONS
};

static link_id guest_link;

static void come_up(link_id link, uint64_t node_id, const char *address)
{
    network_post((struct transport_event){
        TRANSPORT_LINK_UP, link, .text = "a lane", .is_incoming = link >= FIRST_GUEST_LINK,
        .version = PEER_PROTOCOL_VERSION, .node_id = node_id, .address = address});
    node_settle();
}

static void call(uint64_t node_id, struct input body)
{
    char address[TRANSPORT_ADDRESS_BYTES] = "";
    take_bytes(&body, address, sizeof address - 1);
    come_up(++guest_link, node_id, *address ? address : PEER_ADDRESS);
}

static void restart(uint64_t node_id)
{
    link_id link = network_link_to(PEER_ADDRESS);
    if (link != 0) {
        network_take_down(link);
        node_settle();
    }
    skip_time(10 * 1000);
    node_settle();
    link = network_link_to(PEER_ADDRESS);
    if (link != 0) {
        come_up(link, node_id, PEER_ADDRESS);
    }
}

static void send_message(struct cue cue, struct input body)
{
    link_id link = cue.action == PEER_ANSWERS ? network_link_to(PEER_ADDRESS) : guest_link;
    if (link == 0) {
        return;
    }
    struct buffer frames = {0};
    if (cue.action == PEER_ASKS_IN_BYTES) {
        buffer_append(&frames, body.bytes, body.size);
    } else {
        bool needs_id = cue.action == PEER_ANSWERS && cue.id == 0;
        frame_step(&frames, cue, needs_id ? network_take_request(link, cue.type) : cue.id, body);
    }
    char *message = text_of((struct input){frames.data, frames.size});
    network_post((struct transport_event){TRANSPORT_MESSAGE, link, .message = message,
                                          .message_bytes = frames.size});
    node_settle();
    free(message);
    buffer_free(&frames);
}

static void act(struct cue cue, struct input body)
{
    if (cue.action < NODE_ACTIONS) {
        node_act(cue, body);
    } else if (cue.action == PEER_CALLS) {
        call(cue.id + 1U, body);
    } else if (cue.action == PEER_RESTARTS) {
        restart(cue.id + 1U);
    } else if (cue.action == READ_ENDS) {
        network_end_read(cue.status == KVF_OK ? KVF_OK : KVF_INVALID);
        node_settle();
    } else {
        send_message(cue, body);
    }
}

static bool run(struct input script)
{
    struct store_config config = node_config();
    config.cluster = (struct cluster_config){OWN_ADDRESS, .peers = PEER_ADDRESS,
                                             .timeout_ms = 100 * 1000, .stall_ms = 500 * 1000};
    node_open(&config);
    guest_link = FIRST_GUEST_LINK;
    come_up(network_link_to(PEER_ADDRESS), PEER_NODE, PEER_ADDRESS);
    come_up(guest_link, PEER_NODE, PEER_ADDRESS);
    struct cue cue;
    struct input body;
    while (take_step(&script, &cue, &body)) {
        cue.action %= ACTIONS;
        act(cue, body);
    }
    return node_close();
}

static void add_location(struct buffer *script, uint32_t key, uint32_t count)
{
    add_cue(script, PEER_ANSWERS, MESSAGE_LOCATE, 0);
    for (uint32_t i = key; i < key + count; i++) {
        APPEND(script, struct location, PEER_NODE, i, 3, 0);
    }
}

// Of the first chunk.
static void add_grant(struct buffer *script)
{
    add_cue(script, PEER_ANSWERS, MESSAGE_FETCH, 0);
    APPEND(script, struct peer_grant, sample_shape, sample_origin, SAMPLE_GROUPS * SAMPLE_HEADS,
           600 * 1000);
    kvf_digest parents[SAMPLE_GROUPS] = {sample_key(0), sample_key(0)};
    BUFFER_PUSH(script, parents);
    for (uint16_t i = 0, count = SAMPLE_GROUPS * SAMPLE_HEADS; i < count; i++) {
        APPEND(script, struct fetched_piece, (i + 1) * PAGE_BYTES, PAGE_BYTES, i / SAMPLE_HEADS,
               i % SAMPLE_HEADS, 0, SAMPLE_LAYERS, 0, SAMPLE_LAYERS);
    }
    buffer_append(script, "{}", sizeof "{}");
    add_cue(script, READ_ENDS, 0, 0);
}

// It succeeds only if the first chunk has come.
static void end_script(struct buffer *script)
{
    add_cue(script, CLIENT_SENDS, MESSAGE_FETCH, 99);
    append_fetch(script, 1);
    seed_buffer(ACCEPTED, script);
}

static void sow_pulls(void)
{
    struct buffer script = {0};
    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, CLIENT_SENDS, MESSAGE_LOOKUP, 1);
    append_lookup(&script, 1);
    add_location(&script, 0, 2);
    APPEND(&script, struct location, PEER_NODE, 1, 3, 5);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FETCH, 2);
    append_fetch(&script, 1);
    add_location(&script, 0, 2);
    add_grant(&script);
    end_script(&script);

    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, CLIENT_SENDS, MESSAGE_HANDOFF_TAKE, 1);
    append_handoff(&script, 1, PEER_ADDRESS);
    add_cue(&script, PEER_ANSWERS, MESSAGE_CLAIM, 0);
    APPEND(&script, struct claim_reply, CLAIM_FILLED, 1, sample_key(1).bytes[0]);
    append_runs(&script, 1);
    add_grant(&script);
    end_script(&script);

    add_cue(&script, PEER_ASKS, MESSAGE_OFFER, 1);
    append_fetch(&script, 1);
    add_grant(&script);
    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, CLIENT_SENDS, MESSAGE_PREFETCH, 0);
    append_prefetch(&script, 2);
    end_script(&script);
}

static void sow_guests(void)
{
    struct buffer script = {0};
    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, CLIENT_SENDS, MESSAGE_HANDOFF_GIVE, 20);
    append_handoff(&script, 1, NULL);
    add_cue(&script, PEER_ASKS, MESSAGE_CLAIM, 1);
    APPEND(&script, struct claim_request, 7, CLAIM_FILLING, 0, 1000, true);
    add_store(&script, 1, PAGE_BYTES);
    add_cue(&script, PEER_ASKS, MESSAGE_FETCH, 2);
    append_fetch(&script, 1);
    add_cue(&script, PEER_ASKS, MESSAGE_RELEASE, 2);
    add_cue(&script, PEER_ASKS, MESSAGE_UNLEASE, 0);
    APPEND(&script, uint64_t, 7);
    add_cue(&script, PEER_ASKS, MESSAGE_HINTS, 0);
    APPEND(&script, struct hint, 3, 0, 3, 0, 0);
    APPEND(&script, struct hint, 4, 3, 3, 5, 0);
    add_cue(&script, PEER_CALLS, 0, 5);
    buffer_append(&script, "127.0.0.1:3", sizeof "127.0.0.1:3");
    add_cue(&script, PEER_ASKS, MESSAGE_LOCATE, 3);
    APPEND(&script, struct locate_request, 1, true);
    APPEND(&script, uint64_t, 3);
    add_cue(&script, PEER_ASKS_IN_BYTES, 0, 0);
    APPEND(&script, struct frame, sizeof(struct purge_rule), MESSAGE_PURGE, KVF_OK, 4);
    APPEND(&script, struct purge_rule, {{9}}, 1, 1);
    end_script(&script);
}

// The store fills up beside a spare, hears that a chunk is damaged, and purges.
static void sow_spare(void)
{
    struct buffer script = {0};
    add_hello(&script, CLIENT_SENDS);
    add_cue(&script, PEER_ANSWERS, MESSAGE_STATUS, 0);
    APPEND(&script, struct peer_status, {0, 0}, {GIB, 0}, 0, true);
    add_store(&script, 7, 4 * PAGE_BYTES);
    add_store(&script, 5, 4 * PAGE_BYTES);
    add_cue(&script, PEER_ANSWERS, MESSAGE_OFFER, 0);
    add_store(&script, 1, PAGE_BYTES);
    add_cue(&script, CLIENT_SENDS, MESSAGE_FETCH, 2);
    append_fetch(&script, 1);
    add_cue(&script, TIME_PASSES, 0, 10);
    add_cue(&script, PEER_ASKS, MESSAGE_SUSPECT, 0);
    APPEND(&script, kvf_digest, {6});
    add_cue(&script, CLIENT_SENDS, MESSAGE_PURGE, 4);
    APPEND(&script, struct purge_request, {{9}}, false);
    add_cue(&script, PEER_ANSWERS, MESSAGE_PURGE, 0);
    APPEND(&script, uint64_t, 1);
    add_cue(&script, PEER_RESTARTS, 0, 3);
    end_script(&script);
}

static void sow(void)
{
    sow_pulls();
    sow_guests();
    sow_spare();
}

const struct fuzz_target peer_messages_target = {"peer_messages", run, sow, .takes_json = false};
