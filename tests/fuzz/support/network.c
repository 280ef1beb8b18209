#include "tests/fuzz/support/network.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "kvstore/wire.h"
#include "tests/support/wrap.h"

WRAP(transport_open);
WRAP(transport_close);
WRAP(transport_node_id);
WRAP(transport_address);
WRAP(transport_connect);
WRAP(transport_send);
WRAP(transport_read);
WRAP(transport_drop);
WRAP(transport_next_event);
WRAP(clock_now_ns);

struct dialled {
    char address[TRANSPORT_ADDRESS_BYTES];
    bool is_down;
};

// A request, or a read. One that is done with has no link.
struct awaited {
    link_id link;
    uint64_t id;
    uint16_t type; // 0 for a read
};

static struct network {
    uint64_t memory_bytes;
    struct buffer events;
    size_t taken_count;
    struct buffer dialled; // link N is number N - 1
    struct buffer awaited;
} network;

static _Atomic uint64_t skipped_ns;

uint64_t fake_clock_now_ns(void)
{
    return real_clock_now_ns() + skipped_ns;
}

void skip_time(uint64_t duration_ms)
{
    skipped_ns += duration_ms * NS_PER_MS;
}

void network_post(struct transport_event event)
{
    BUFFER_PUSH(&network.events, event);
}

link_id network_link_to(const char *address)
{
    const struct dialled *dialled = network.dialled.data;
    link_id link = BUFFER_COUNT(network.dialled, struct dialled);
    while (link > 0 && strcmp(dialled[link - 1].address, address) != 0) {
        link--;
    }
    return link > 0 && !dialled[link - 1].is_down ? link : 0;
}

// A `link` of 0 is any.
static struct awaited take_awaited(link_id link, uint16_t type)
{
    struct awaited *all = network.awaited.data;
    for (size_t i = 0; i < BUFFER_COUNT(network.awaited, struct awaited); i++) {
        struct awaited found = all[i];
        if (found.link != 0 && (link == 0 || found.link == link) && found.type == type) {
            all[i].link = 0;
            return found;
        }
    }
    return (struct awaited){0};
}

uint64_t network_take_request(link_id link, uint16_t type)
{
    return type != 0 ? take_awaited(link, type).id : 0;
}

static bool end_read(link_id link, kvf_status status)
{
    struct awaited read = take_awaited(link, 0);
    if (read.link != 0) {
        network_post(
            (struct transport_event){TRANSPORT_READ_ENDED, read.link, status, .tag = read.id});
    }
    return read.link != 0;
}

bool network_end_read(kvf_status status)
{
    return end_read(0, status);
}

void network_take_down(link_id link)
{
    ASSERT(link != 0);
    if (link <= BUFFER_COUNT(network.dialled, struct dialled)) {
        ((struct dialled *)network.dialled.data)[link - 1].is_down = true;
    }
    while (end_read(link, KVF_UNAVAILABLE)) {
    }
    network_post((struct transport_event){TRANSPORT_LINK_DOWN, link, .text = "it is down"});
}

kvf_status fake_transport_open(const struct transport_params *params, struct transport **transport)
{
    network = (struct network){.memory_bytes = params->memory_bytes};
    *transport = (struct transport *)&network;
    return KVF_OK;
}

void fake_transport_close(struct transport *transport)
{
    buffer_free(&network.events);
    buffer_free(&network.dialled);
    buffer_free(&network.awaited);
}

uint64_t fake_transport_node_id(const struct transport *transport)
{
    return 1;
}

const char *fake_transport_address(const struct transport *transport)
{
    return OWN_ADDRESS;
}

link_id fake_transport_connect(struct transport *transport, const char *address)
{
    struct dialled dialled = {.is_down = false};
    snprintf(dialled.address, sizeof dialled.address, "%s", address);
    BUFFER_PUSH(&network.dialled, dialled);
    return BUFFER_COUNT(network.dialled, struct dialled);
}

// What a store sends must be whole frames.
void fake_transport_send(struct transport *transport, link_id link, const void *message,
                         size_t message_bytes)
{
    struct buffer frames = {.data = (void *)message, .size = message_bytes};
    for (size_t position = 0; position < message_bytes;) {
        struct message sent;
        ASSERT(wire_next(&frames, &position, &sent) == KVF_OK && sent.frame.type != 0);
        struct awaited request = {link, sent.frame.id, sent.frame.type};
        buffer_append(&network.awaited, &request, request.id != 0 ? sizeof request : 0);
    }
}

kvf_status fake_transport_read(struct transport *transport, link_id link,
                               const struct transport_piece *pieces, size_t piece_count,
                               uint64_t tag)
{
    for (const struct transport_piece *piece = pieces; piece < pieces + piece_count; piece++) {
        ASSERT(piece->local_offset >= PAGE_BYTES && piece->local_offset < network.memory_bytes &&
               piece->size_bytes <= network.memory_bytes - piece->local_offset);
    }
    struct awaited read = {link, tag, 0};
    BUFFER_PUSH(&network.awaited, read);
    return KVF_OK;
}

void fake_transport_drop(struct transport *transport, link_id link)
{
    network_take_down(link);
}

bool fake_transport_next_event(struct transport *transport, struct transport_event *event)
{
    if (network.taken_count == BUFFER_COUNT(network.events, struct transport_event)) {
        return false;
    }
    *event = ((const struct transport_event *)network.events.data)[network.taken_count++];
    return true;
}
